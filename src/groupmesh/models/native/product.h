// Matrix products on one thread, for vectors of 8 or 16 LANES (AVX2 or AVX-512). The right factor
// is read in panels that are two vectors wide. Each output is summed in float32 and in one order,
// so it does not depend on the rows beside it.
//
// With BFLOAT16, one instruction multiplies two pairs of neighbours. So a word of a panel holds
// two rows, and the left factor's columns must be adjacent, with a zero after an odd number.

#include <immintrin.h>
#include <stdbool.h>

#include "stored.h"

#define PANEL (2 * LANES)
// A tile of the output is this high, so that its sums keep the multipliers busy.
#define ROWS (LANES == 8 ? 6 : 8)
#define PER_WORD (1 + BFLOAT16)
#define INLINE static inline __attribute__((always_inline))

typedef uint32_t word __attribute__((may_alias));
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
// An element is at[i * row + j * column].
typedef struct { stored *at; int64_t row, column; } Matrix;
// Its columns are adjacent, in float32 or else in bfloat16.
typedef struct { char *at; int64_t row; bool is_narrow; } Output;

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
INLINE Output within(Output y, int64_t i, int64_t j) {
  return (Output){y.at + (i * y.row + j) * (BFLOAT16 && y.is_narrow ? 2 : 4), y.row, y.is_narrow};
}

// Writes or adds the first `count` sums, which may be fewer than none or more than there are.
INLINE void put(Output y, vector sums, int64_t count, bool add) {
#if LANES == 8
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  const __m256i real = _mm256_cmpgt_epi32(_mm256_set1_epi32(count), lanes);
  if (add) sums += _mm256_maskload_ps((float *)y.at, real);
  if (count >= LANES) *(vector *)y.at = sums;
  else _mm256_maskstore_ps((float *)y.at, real, sums);
#else
  const __mmask16 real = count > 0 ? (1 << least(count, LANES)) - 1 : 0;
#if BFLOAT16
  if (y.is_narrow) {
    if (add)
      sums += (vector)((words)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(real, y.at)) << 16);
    _mm256_mask_storeu_epi16(y.at, real, (__m256i)_mm512_cvtneps_pbh(sums));
    return;
  }
#endif
  if (add) sums += _mm512_maskz_loadu_ps(real, y.at);
  _mm512_mask_storeu_ps(y.at, real, sums);
#endif
}

// Its `depth` is in words.
typedef struct { const word *at; int64_t depth, columns; } Panel;
// Of a HALF panel only the left vector is read, as for an adapter's rank. A row of a NARROW panel
// is one vector, with the columns j and j + LANES in bfloat16 in word j.
typedef enum { WHOLE, HALF, NARROW } Kind;
// What the next panel needs from memory. Tile n of the first `runs` fetches the run at n * `apart`
// bytes, and goes `step` bytes on for each row of its panel.
typedef struct { const char *at; int64_t runs, apart, step; } Ahead;

#if BFLOAT16
#define MULTIPLY_ADD "vdpbf16ps %2, %1, %0"
#else
#define MULTIPLY_ADD "vfmadd231ps %2, %1, %0"
#endif
// Adds one word of x, times a row of the panel, to a row's sums. Left to itself, GCC spills
// sums and addresses from this loop, which costs a fifth of the speed.
#define ADD_ROW(r, address)                                                                     \
  if (r < rows) {                                                                               \
    __asm__ volatile("vbroadcastss " address ", %0" : "=v"(one) : "r"(in[r / 3]), "r"(apart));  \
    __asm__ volatile(MULTIPLY_ADD : "+v"(sums[r][0]) : "v"(one), "v"(left));                    \
    if (kind != HALF) __asm__ volatile(MULTIPLY_ADD : "+v"(sums[r][1]) : "v"(one), "v"(right)); \
  }

INLINE void tile(Output y, Matrix x, Panel panel, bool add, const int rows, const Kind kind,
                 const char *ahead, int64_t step) {
  vector sums[8][2] = {0}, one;
  const stored *in[] = {x.at, x.at + 3 * x.row, x.at + 6 * x.row};
  const word *factors = panel.at;
  const int64_t apart = x.row * sizeof(stored);
  // With AVX2, fetching the output would cost a shallow product a third of its speed.
  for (int r = 0; r < rows * (LANES == 16); r++)
    for (int half = 0; half < 2; half++) __builtin_prefetch(within(y, r, half * (PANEL - 1)).at, 1);
  __asm__ volatile("" ::: "memory");  // ADD_ROW does not declare what it reads.
#pragma GCC unroll 2
  for (int64_t i = panel.depth; i; i--) {
    vector left = *(const vector *)factors, right;
    __builtin_prefetch(ahead, 0, 2);
    if (kind == NARROW) {
      right = (vector)((words)left & 0xffff0000);
      left = (vector)((words)left << 16);
    } else right = *(const vector *)(factors + LANES);
    ADD_ROW(0, "(%1)") ADD_ROW(1, "(%1,%2)") ADD_ROW(2, "(%1,%2,2)") ADD_ROW(3, "(%1)")
    ADD_ROW(4, "(%1,%2)") ADD_ROW(5, "(%1,%2,2)") ADD_ROW(6, "(%1)") ADD_ROW(7, "(%1,%2)")
    for (int n = 0; n < 3; n++) in[n] += BFLOAT16 ? 2 : x.column;
    factors += kind == NARROW ? LANES : PANEL, ahead += step;
  }
  __asm__ volatile("" ::: "memory");
#pragma GCC unroll 2
  for (int half = 0; half < 2; half++)
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++)
      if (!half || kind != HALF)
        put(within(y, r, half * LANES), sums[r][half], panel.columns - half * LANES, add);
}

// y = x @ panel, or += with `add`.
INLINE void tiles(Output y, Matrix x, int64_t rows, Panel panel, Ahead next, bool add,
                  const Kind kind) {
  const int64_t count = (rows + ROWS - 1) / ROWS, lower = rows / count, higher = rows % count;
  for (int64_t n = 0, done = 0; n < count; n++) {
    const char *ahead = next.at + least(n, next.runs - 1) * next.apart;
    const int64_t step = n < next.runs ? next.step : 0;
    const int own = lower + (n < higher);
    const Output out = within(y, done, 0);
    const Matrix in = from(x, done, 0);
#define CASE(N) case N: if (N <= ROWS) tile(out, in, panel, add, N, kind, ahead, step); break;
    switch (own) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
    done += own;
  }
}

// Copies 4 words from each of 8 columns, which are `apart`, to 4 rows of a panel.
INLINE void turn(word *to, const stored *at, int64_t apart) {
  __m256 v[4];
  for (int j = 0; j < 4; j++)
    v[j] = _mm256_loadu2_m128((float *)(at + (j + 4) * apart), (float *)(at + j * apart));
  const __m256 low = _mm256_unpacklo_ps(v[0], v[1]), high = _mm256_unpackhi_ps(v[0], v[1]);
  const __m256 low2 = _mm256_unpacklo_ps(v[2], v[3]), high2 = _mm256_unpackhi_ps(v[2], v[3]);
  _mm256_storeu_ps((float *)to, _mm256_shuffle_ps(low, low2, 0x44));
  _mm256_storeu_ps((float *)to + PANEL, _mm256_shuffle_ps(low, low2, 0xee));
  _mm256_storeu_ps((float *)to + 2 * PANEL, _mm256_shuffle_ps(high, high2, 0x44));
  _mm256_storeu_ps((float *)to + 3 * PANEL, _mm256_shuffle_ps(high, high2, 0xee));
}

// The word for the number at `at`, and in bfloat16 also for the one below it, if there is one.
INLINE word word_of(const stored *at, int64_t below, bool is_last) {
  return BFLOAT16 ? (word)at[0] | (is_last ? 0 : (word)at[below] << 16) : to_bits(wide(*at));
}

// Copies the first columns of b to a panel, and fills that up with zeros.
static void pack(word *restrict panel, Matrix b, int64_t depth, int64_t columns) {
  const int64_t whole = depth / PER_WORD, all = (depth + BFLOAT16) / PER_WORD;
  int64_t i = 0;
  if (columns < PANEL) memset(panel, 0, all * PANEL * sizeof(word));
  if (b.column == 1)
    for (; i < whole; i++) {
      const stored *row = from(b, i * PER_WORD, 0).at;
      if (columns == PANEL)
#pragma omp simd
        for (int j = 0; j < PANEL; j++) panel[i * PANEL + j] = word_of(row + j, b.row, false);
      else
        for (int j = 0; j < columns; j++) panel[i * PANEL + j] = word_of(row + j, b.row, false);
    }
  else if (columns % 8 == 0 && b.row == 1)
    for (int64_t j = 0; j < columns; j += 8)
      for (i = 0; i + 4 <= whole; i += 4)
        turn(panel + i * PANEL + j, from(b, i * PER_WORD, j).at, b.column);
  for (; i < all; i++)
    for (int j = 0; j < columns; j++)
      panel[i * PANEL + j] = word_of(from(b, i * PER_WORD, j).at, b.row, i == whole);
}

// y = x @ b, or += with `add`, for y of [rows, columns] and a `depth` of at least 1. It passes over
// y once for each DEPTH words, so a longer product needs a y in float32.
static __attribute__((noinline, noclone)) void product(Output y, Matrix x, Matrix b, int64_t rows,
                                              int64_t depth, int64_t columns, bool add) {
  _Alignas(64) word packed[DEPTH * PANEL];
  const int64_t part = PER_WORD * even_part((depth + BFLOAT16) / PER_WORD, DEPTH);
  for (int64_t k = 0; k < depth; k += part)
    for (int64_t j = 0; j < columns; j += PANEL) {
      const int64_t own = least(part, depth - k), size = sizeof(stored);
      const Panel panel = {packed, (own + BFLOAT16) / PER_WORD, least(PANEL, columns - j)};
      const char *source = (const char *)from(b, k, j + PANEL).at;
      // A run is a column, or a strip of the rows, or four columns that lie end to end.
      Ahead next = {source, PANEL, size * b.column, 4 * b.row};
      if (b.column == 1) next.runs = LANES / 8, next.apart = BFLOAT16 ? size * b.row : 64;
      else if (b.column == own) next.runs = PANEL / 4, next.apart *= 4, next.step *= 4;
      pack(packed, from(b, k, j), own, panel.columns);
      const Output out = within(y, 0, j);
      if (panel.columns > LANES) tiles(out, from(x, 0, k), rows, panel, next, add || k, WHOLE);
      else tiles(out, from(x, 0, k), rows, panel, next, add || k, HALF);
    }
}
