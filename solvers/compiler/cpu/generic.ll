; What pool.ll needs of any other processor. Its floating-point mode is left alone.

define internal void @pause() {
  ret void
}

define internal void @set_mode(i64 %mode) {
  ret void
}

define internal i64 @flush_denormals() {
  ret i64 0
}
