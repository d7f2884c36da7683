// One tile of a matrix product, over one part of the summed depth. Tables say where each row, column
// and depth of each view lies, so a convolution is the same code as a dense layer.
using Real = $real;
constexpr int ROWS = $rows, COLUMNS = $columns, DEPTH = $depth;
constexpr int OWN_ROWS = $own_rows, OWN_COLUMNS = $own_columns;  // the sums in one thread's registers
constexpr int ACROSS = COLUMNS / OWN_COLUMNS, SWEEP = THREADS / DEPTH;
constexpr int A_EACH = (ROWS + SWEEP - 1) / SWEEP, B_EACH = (COLUMNS + SWEEP - 1) / SWEEP;  // that a thread fetches
// Padding by four spreads a column over the banks, and keeps a thread's values aligned for one wide read.
__shared__ __align__(16) Real a_tile[DEPTH][ROWS + 4];
__shared__ __align__(16) Real b_tile[DEPTH][COLUMNS + 4];

const Index part = block % parts, tile = block / parts;
const Index first_column = tile % column_tiles * COLUMNS;
const Index first_row = tile / column_tiles % row_tiles * ROWS;
const Index batch_row = tile / column_tiles / row_tiles * rows;
const Index begin = part * share, end = smaller(begin + share, depth);

// A thread fetches at one depth, and its neighbours lie whichever way the factor's memory runs.
// Beyond the edge the last row or column is repeated; those sums are never stored.
const int a_depth = a_runs_deep ? thread % DEPTH : thread / SWEEP;
const int b_depth = b_runs_deep ? thread % DEPTH : thread / SWEEP;
const int a_row = a_runs_deep ? thread / DEPTH : thread % SWEEP;
const int b_column = b_runs_deep ? thread / DEPTH : thread % SWEEP;
Index a_at[A_EACH], b_at[B_EACH];
#pragma unroll
for (int i = 0; i < A_EACH; i++)
  a_at[i] = row_at[batch_row + smaller(first_row + a_row + i * SWEEP, rows - 1)];
#pragma unroll
for (int j = 0; j < B_EACH; j++)
  b_at[j] = row_at[all_rows + batch_row] + column_at[columns + smaller(first_column + b_column + j * SWEEP, columns - 1)];
Index a_deep = depth_at[smaller(begin + a_depth, depth - 1)];
Index b_deep = depth_at[depth + smaller(begin + b_depth, depth - 1)];

const int down = thread / ACROSS, across = thread % ACROSS;
Real sums[OWN_ROWS][OWN_COLUMNS] = {};
#pragma unroll 1
for (Index k = begin;; k += DEPTH) {
  // The next slice is on its way from memory while the last is multiplied.
  Real a_next[A_EACH], b_next[B_EACH];
  #pragma unroll
  for (int i = 0; i < A_EACH; i++) a_next[i] = k + a_depth < end ? $a[a_at[i] + a_deep] : 0;
  #pragma unroll
  for (int j = 0; j < B_EACH; j++) b_next[j] = k + b_depth < end ? $b[b_at[j] + b_deep] : 0;
  a_deep = depth_at[smaller(k + DEPTH + a_depth, depth - 1)];
  b_deep = depth_at[depth + smaller(k + DEPTH + b_depth, depth - 1)];

  if (k > begin) {
    #pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      Real a[OWN_ROWS], b[OWN_COLUMNS];
      #pragma unroll
      for (int i = 0; i < OWN_ROWS; i++) a[i] = a_tile[d][down * OWN_ROWS + i];
      #pragma unroll
      for (int j = 0; j < OWN_COLUMNS; j++) b[j] = b_tile[d][across * OWN_COLUMNS + j];
      #pragma unroll
      for (int i = 0; i < OWN_ROWS; i++)
        #pragma unroll
        for (int j = 0; j < OWN_COLUMNS; j++) sums[i][j] = $fma(a[i], b[j], sums[i][j]);
    }
    if (k >= end) break;
    __syncthreads();
  }

  // A thread's columns are side by side in the tile but ACROSS apart in the result, whose stores coalesce.
  #pragma unroll
  for (int i = 0; i < A_EACH; i++)
    if (ROWS >= SWEEP || a_row < ROWS) a_tile[a_depth][a_row + i * SWEEP] = a_next[i];
  #pragma unroll
  for (int j = 0; j < B_EACH; j++) {
    const int column = b_column + j * SWEEP;
    if (COLUMNS >= SWEEP || column < COLUMNS) b_tile[b_depth][column % ACROSS * OWN_COLUMNS + column / ACROSS] = b_next[j];
  }
  __syncthreads();
}

#pragma unroll
for (int i = 0; i < OWN_ROWS; i++) {
  #pragma unroll
  for (int j = 0; j < OWN_COLUMNS; j++) {
    const Index row = first_row + down * OWN_ROWS + i, column = first_column + j * ACROSS + across;
    if (row < rows && column < columns) {
      const Real $sum = sums[i][j];
      $epilogue
    }
  }
}
