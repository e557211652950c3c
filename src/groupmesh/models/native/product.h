// Matrix products in float32 with AVX2, on one thread. The right factor is read in panels of 16
// columns. Each output is summed in one order, so it does not depend on the rows beside it.

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define PANEL 16
// A tile of the output is this high, so that its sums fill the registers.
#define ROWS 6
// A panel has at most this many rows.
#define DEPTH 768
#define INLINE static inline __attribute__((always_inline))

// An element is at[i * row + j * column].
typedef struct { float *at; int64_t row, column; } Matrix;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
// The largest of the fewest equal parts of `whole` that are no more than `most`.
INLINE int64_t even_part(int64_t whole, int64_t most) {
  const int64_t parts = (whole + most - 1) / most;
  return (whole + parts - 1) / parts;
}
INLINE Matrix from(Matrix m, int64_t i, int64_t j) {
  return (Matrix){m.at + i * m.row + j * m.column, m.row, m.column};
}
INLINE Matrix transposed(Matrix m) { return (Matrix){m.at, m.column, m.row}; }

// A row of a `narrow` panel is 8 words, with columns j and j + 8 in bfloat16 in word j.
typedef struct { const void *at; int64_t depth, columns; } Panel;
// What the next panel needs from memory. Tile n of the first `runs` fetches the run at n * `apart`
// bytes, and goes `step` bytes on for each row of its panel.
typedef struct { const char *at; int64_t runs, apart, step; } Ahead;

// Adds one number of x, times a row of the panel, to a row's sums. Left to itself, GCC spills
// sums and addresses from this loop, which costs a fifth of the speed.
#define ADD_ROW(r, address)                                                                  \
  if (r < rows)                                                                              \
    __asm__ volatile("vbroadcastss " address ", %[one]\n"                                    \
                     "vfmadd231ps %[left], %[one], %0\n"                                     \
                     "vfmadd231ps %[right], %[one], %1"                                      \
                     : "+x"(sums[r][0]), "+x"(sums[r][1]), [one] "=&x"(one)                  \
                     : [left] "x"(left), [right] "x"(right), [in] "r"(r < 3 ? in : further), \
                       [stride] "r"(4 * x.row));

INLINE void tile(Matrix y, Matrix x, Panel panel, bool add, const int rows, const bool narrow,
                 const char *ahead, int64_t step) {
  __m256 sums[ROWS][2] = {0}, one;
  const float *in = x.at, *further = in + 3 * x.row, *factors = panel.at;
  __asm__ volatile("" ::: "memory");  // ADD_ROW does not declare what it reads.
#pragma GCC unroll 2
  for (int64_t i = panel.depth; i; i--) {
    __m256 left = _mm256_loadu_ps(factors), right;
    __builtin_prefetch(ahead, 0, 2);
    if (narrow) {
      right = _mm256_and_ps(left, (__m256)_mm256_set1_epi32(0xffff0000));
      left = (__m256)_mm256_slli_epi32((__m256i)left, 16);
    } else right = _mm256_loadu_ps(factors + 8);
    ADD_ROW(0, "(%[in])") ADD_ROW(1, "(%[in],%[stride])") ADD_ROW(2, "(%[in],%[stride],2)")
    ADD_ROW(3, "(%[in])") ADD_ROW(4, "(%[in],%[stride])") ADD_ROW(5, "(%[in],%[stride],2)")
    in += x.column, further += x.column, factors += narrow ? 8 : 16, ahead += step;
  }
  __asm__ volatile("" ::: "memory");
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  for (int half = 0; half < 2; half++) {
    const __m256i real = _mm256_cmpgt_epi32(_mm256_set1_epi32(panel.columns - 8 * half), lanes);
    for (int r = 0; r < rows; r++) {
      float *out = y.at + r * y.row + 8 * half;
      __m256 sum = sums[r][half];
      if (add) sum = _mm256_add_ps(sum, _mm256_maskload_ps(out, real));
      if (panel.columns == PANEL) _mm256_storeu_ps(out, sum);
      else _mm256_maskstore_ps(out, real, sum);
    }
  }
}

// y = x @ panel, or += with `add`. The columns of y are adjacent.
INLINE void tiles(Matrix y, Matrix x, int64_t rows, Panel panel, Ahead next, bool add,
                  const bool narrow) {
  const int64_t count = (rows + ROWS - 1) / ROWS;
  for (int64_t n = 0, done = 0; n < count; n++) {
    const char *ahead = next.at + least(n, next.runs - 1) * next.apart;
    const int64_t step = n < next.runs ? next.step : 0;
    const int own = rows / count + (n < rows % count);
    const Matrix out = from(y, done, 0), in = from(x, done, 0);
#define CASE(N) case N: tile(out, in, panel, add, N, narrow, ahead, step); break;
    switch (own) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
    done += own;
  }
}

// Copies the first columns of b to a panel, and fills that up with zeros.
static void pack(float *panel, Matrix b, int64_t depth, int64_t columns) {
  int64_t i = 0;
  if (columns == PANEL && b.column == 1)
    for (; i < depth; i++) memcpy(panel + i * PANEL, b.at + i * b.row, PANEL * sizeof(float));
  else if (columns == PANEL && b.row == 1)
    for (; i + 4 <= depth; i += 4)
      for (int half = 0; half < PANEL; half += 8) {
        const float *at = b.at + half * b.column + i;
        __m256 v[4];
        for (int j = 0; j < 4; j++)
          v[j] = _mm256_loadu2_m128(at + (j + 4) * b.column, at + j * b.column);
        const __m256 low = _mm256_unpacklo_ps(v[0], v[1]), high = _mm256_unpackhi_ps(v[0], v[1]);
        const __m256 low2 = _mm256_unpacklo_ps(v[2], v[3]), high2 = _mm256_unpackhi_ps(v[2], v[3]);
        float *to = panel + i * PANEL + half;
        _mm256_storeu_ps(to, _mm256_shuffle_ps(low, low2, 0x44));
        _mm256_storeu_ps(to + PANEL, _mm256_shuffle_ps(low, low2, 0xee));
        _mm256_storeu_ps(to + 2 * PANEL, _mm256_shuffle_ps(high, high2, 0x44));
        _mm256_storeu_ps(to + 3 * PANEL, _mm256_shuffle_ps(high, high2, 0xee));
      }
  for (; i < depth; i++)
    for (int j = 0; j < PANEL; j++) panel[i * PANEL + j] = j < columns ? *from(b, i, j).at : 0;
}

// y = x @ b, or += with `add`, for y of [rows, columns] and a `depth` of at least 1.
static __attribute__((noinline, noclone)) void product(Matrix y, Matrix x, Matrix b, int64_t rows,
                                              int64_t depth, int64_t columns, bool add) {
  _Alignas(64) float packed[DEPTH * PANEL];
  const int64_t part = even_part(depth, DEPTH);
  for (int64_t k = 0; k < depth; k += part)
    for (int64_t j = 0; j < columns; j += PANEL) {
      const Panel panel = {packed, least(part, depth - k), least(PANEL, columns - j)};
      const char *source = (const char *)from(b, k, j + PANEL).at;
      const Ahead next = {source, b.column == 1 ? 1 : PANEL, 4 * b.column, 4 * b.row};
      pack(packed, from(b, k, j), panel.depth, panel.columns);
      tiles(from(y, 0, j), from(x, 0, k), rows, panel, next, add || k, false);
    }
}
