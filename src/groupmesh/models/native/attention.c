// The trainer's attention, on all threads. It computes in float32, whatever its tensors hold.

#include <omp.h>

#if BFLOAT16
#define held uint16_t
#define FROM_HELD from_bfloat16
#define TO_HELD to_bfloat16
#else
#define held float
#define FROM_HELD
#define TO_HELD
#endif
#undef BFLOAT16
#define BFLOAT16 0
#include "product.h"

// The queries are the tokens at the last `queries` of the `keys` indices from `start` on.
typedef struct { int64_t start, keys, queries; } Block;

// Turns a row of scores into weights, which are 0 outside [first, end).
static void softmax(float *row, int64_t first, int64_t end, int64_t size, float scale) {
  float top = -INFINITY, total = 0;
#pragma omp simd reduction(max : top)
  for (int64_t i = first; i < end; i++) top = row[i] > top ? row[i] : top;
#pragma omp simd reduction(+ : total)
  for (int64_t i = first; i < end; i++) total += row[i] = exponential((row[i] - top) * scale);
  const float share = 1 / total;
  // A weight under 1e-20 changes no sum, and its products would be subnormal, which is slow.
  for (int64_t i = first; i < end; i++) row[i] = row[i] < 1e-20f ? 0 : row[i] * share;
  memset(row, 0, first * sizeof(float));
  memset(row + end, 0, (size - end) * sizeof(float));
}

// Turns the gradient of a row's weights into that of its scores.
static void softmax_backward(float *gradient, const float *weights, int64_t size, float scale) {
  float mean = 0;
#pragma omp simd reduction(+ : mean)
  for (int64_t i = 0; i < size; i++) mean += weights[i] * gradient[i];
#pragma omp simd
  for (int64_t i = 0; i < size; i++) gradient[i] = weights[i] * (gradient[i] - mean) * scale;
}

INLINE Output into(Matrix m) { return (Output){(char *)m.at, m.row, false}; }

// Some of each token's heads, in a tensor of [tokens, heads, width]: `size` numbers from `first`.
typedef struct { int64_t first, size, row; } Heads;

static void gather(float *rows, const held *whole, Heads heads, const int64_t *indices,
                   int64_t count) {
  for (int64_t n = 0; n < count; n++) {
    const held *own = whole + indices[n] * heads.row + heads.first;
#pragma omp simd
    for (int64_t i = 0; i < heads.size; i++) rows[n * heads.size + i] = FROM_HELD(own[i]);
  }
}

static void scatter(held *whole, const float *rows, Heads heads, const int64_t *indices,
                    int64_t count) {
  for (int64_t n = 0; n < count; n++) {
    held *own = whole + indices[n] * heads.row + heads.first;
#pragma omp simd
    for (int64_t i = 0; i < heads.size; i++) own[i] = TO_HELD(rows[n * heads.size + i]);
  }
}

static void add_rows(float *whole, const float *rows, Heads heads, const int64_t *indices,
                     int64_t count) {
  for (int64_t n = 0; n < count; n++) {
    float *own = whole + indices[n] * heads.row + heads.first;
#pragma omp simd
    for (int64_t i = 0; i < heads.size; i++) own[i] += rows[n * heads.size + i];
  }
}

// Writes causal attention to `out`. Given `d_out`, it writes the queries' gradient there instead,
// and adds to `d_key` and `d_value`. All are contiguous, and `window` may be 0.
// Each thread has `room` floats of `scratch`: two of each of a block's queries, keys and scores.
void attend(held *out, float *d_key, float *d_value, held *d_out, held *query, held *key,
            held *value, const Block *blocks, const int64_t *indices, float *scratch,
            int64_t threads, int64_t room, int64_t count, int64_t key_heads, int64_t sharing,
            int64_t width, int64_t window, double scale) {
#pragma omp parallel for schedule(dynamic) ordered num_threads(threads)
  for (int64_t task = 0; task < count * key_heads; task++) {
    const Block block = blocks[task / key_heads];
    const int64_t head = task % key_heads, keys = block.keys, prior = keys - block.queries;
    const int64_t *seen = indices + block.start, *own = seen + prior;
    // The query heads that share a key head pose as rows.
    const int64_t rows = block.queries * sharing, group = sharing * width;
    const Heads many = {head * group, group, key_heads * group};
    const Heads one = {head * width, width, key_heads * width};
    const Matrix q = {scratch + omp_get_thread_num() * room, width, 1}, o = from(q, rows, 0);
    const Matrix k = from(o, rows, 0), v = from(k, keys, 0);
    const Matrix weights = {from(v, keys, 0).at, keys, 1}, d_scores = from(weights, rows, 0);
    gather(q.at, query, many, own, block.queries);
    gather(k.at, key, one, seen, keys);
    gather(v.at, value, one, seen, keys);
    product(into(weights), q, transposed(k), rows, width, keys, false);
    for (int64_t row = 0; row < rows; row++) {
      const int64_t end = prior + row / sharing + 1;
      softmax(weights.at + row * keys, window && end > window ? end - window : 0, end, keys, scale);
    }
    if (!d_out) {
      product(into(o), weights, v, rows, keys, width, false);
      scatter(out, o.at, many, own, block.queries);
      continue;
    }
    gather(o.at, d_out, many, own, block.queries);
    product(into(d_scores), o, transposed(v), rows, width, keys, false);
    for (int64_t row = 0; row < rows; row++)
      softmax_backward(d_scores.at + row * keys, weights.at + row * keys, keys, scale);
    // Each gradient takes the place of what is no longer needed.
    product(into(v), transposed(weights), o, keys, rows, width, false);
    product(into(o), d_scores, k, rows, keys, width, false);
    product(into(k), transposed(d_scores), q, keys, rows, width, false);
    scatter(out, o.at, many, own, block.queries);
#pragma omp ordered  // Blocks share keys, and the sum must not depend on the threads.
    {
      add_rows(d_key, k.at, one, seen, keys);
      add_rows(d_value, v.at, one, seen, keys);
    }
  }
}
