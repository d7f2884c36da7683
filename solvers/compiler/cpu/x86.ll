; What pool.ll needs of x86-64. Denormals are flushed because each one costs a hundred cycles or more,
; and a solver's averages are full of them.

declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define internal void @pause() {
  call void @llvm.x86.sse2.pause()
  ret void
}

define internal void @set_mode(i64 %mode) {
  %slot = alloca i64
  store i64 %mode, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}

; Returns the mode that it replaced.
define internal i64 @flush_denormals() {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %bits = load i32, ptr %slot
  %mode = zext i32 %bits to i64
  call void @set_mode(i64 u0x9FC0)              ; flush to zero, round to nearest, no traps
  ret i64 %mode
}
