// Matmuls and the trainer's attention, in float32 on all threads.

#include <math.h>
#include <omp.h>

#include "exponential.h"
#include "product.h"

// For fewer multiplications than this, waking the other threads costs more than it saves.
#define WORTH_THREADS 200000
// A thread takes a block of the output of at most this size at a time.
#define BLOCK_ROWS 600
#define BLOCK_COLUMNS 192

// y = x @ b, or += with `add`. Each has the strides that follow it.
void matmul(float *y, int64_t y_row, float *x, int64_t x_row, int64_t x_column, float *b,
            int64_t b_row, int64_t b_column, int64_t rows, int64_t depth, int64_t columns,
            int64_t add) {
  const Matrix out = {y, y_row, 1}, left = {x, x_row, x_column}, right = {b, b_row, b_column};
  int64_t height = even_part(rows, BLOCK_ROWS), width = BLOCK_COLUMNS;
  const int64_t wanted = 6 * omp_get_max_threads();
#define BLOCKS ((rows + height - 1) / height * ((columns + width - 1) / width))
  while (BLOCKS < wanted && width > 3 * PANEL) width /= 2;
  while (BLOCKS < wanted && height > 96) height = (height + 1) / 2;
#pragma omp parallel for collapse(2) schedule(dynamic) if (rows * depth * columns > WORTH_THREADS)
  for (int64_t j = 0; j < columns; j += width)
    for (int64_t i = 0; i < rows; i += height)
      product(from(out, i, j), from(left, i, 0), from(right, 0, j), least(height, rows - i), depth,
              least(width, columns - j), add);
}

// Lays out a contiguous matrix of [columns, depth] in narrow panels, and says if that lost no digit.
void narrow(uint32_t *b, bool *is_exact, float *matrix, int64_t depth, int64_t columns) {
  const Matrix source = {matrix, 1, depth};
  _Alignas(64) float packed[DEPTH * PANEL];
  uint32_t lost = 0;
  for (int64_t j = 0; j < columns; j += PANEL)
    for (int64_t k = 0; k < depth; k += DEPTH) {
      const int64_t rows = least(DEPTH, depth - k);
      pack(packed, from(source, k, j), rows, least(PANEL, columns - j));
      for (int64_t i = 0; i < rows; i++)
        for (int n = 0; n < 8; n++) {
          const uint32_t low = to_bits(packed[i * PANEL + n]);
          const uint32_t high = to_bits(packed[i * PANEL + n + 8]);
          *b++ = low >> 16 | high, lost |= low | high;
        }
    }
  *is_exact = !(lost & 0xffff);
}

// y = x @ b, where b is in narrow panels. x and y are contiguous.
void narrow_matmul(float *y, float *x, const uint32_t *b, int64_t rows, int64_t depth,
                   int64_t columns) {
  const Matrix out = {y, columns, 1}, left = {x, depth, 1};
  const int64_t height = even_part(rows, ROWS - 1 + 65536 / depth);  // They fit the second cache.
  const int64_t runs = (height + ROWS - 1) / ROWS, step = 32 / runs + 1;
#pragma omp parallel for collapse(2) schedule(guided, 2) if (depth * columns > WORTH_THREADS / 8)
  for (int64_t i = 0; i < rows; i += height)
    for (int64_t j = 0; j < columns; j += PANEL) {
      const Panel panel = {b + j * depth / 2, depth, least(PANEL, columns - j)};
      const Ahead next = {(const char *)panel.at + 32 * depth, runs, step * depth, step};
      tiles(from(out, i, j), from(left, i, 0), least(height, rows - i), panel, next, false, true);
    }
}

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

static void gather(float *rows, Matrix whole, const int64_t *indices, int64_t count, int64_t size) {
  for (int64_t n = 0; n < count; n++)
    memcpy(rows + n * size, whole.at + indices[n] * whole.row, size * sizeof(float));
}

static void add_rows(Matrix whole, const float *rows, const int64_t *indices, int64_t count,
                     int64_t size) {
  for (int64_t n = 0; n < count; n++)
#pragma omp simd
    for (int64_t i = 0; i < size; i++) whole.at[indices[n] * whole.row + i] += rows[n * size + i];
}

// Adds causal attention to `out`. Given `d_out`, it adds the gradients of its inputs to `out`,
// `d_key` and `d_value` instead. All are contiguous, as [tokens, heads, width]. `window` may be 0.
// Each thread has `room` floats of `scratch`: two of each of a block's queries, keys and scores.
void attend(float *out, float *d_key, float *d_value, float *d_out, float *query, float *key,
            float *value, const Block *blocks, const int64_t *indices, float *scratch,
            int64_t threads, int64_t room, int64_t count, int64_t key_heads, int64_t sharing,
            int64_t width, int64_t window, double scale) {
#pragma omp parallel for schedule(dynamic) ordered num_threads(threads)
  for (int64_t task = 0; task < count * key_heads; task++) {
    const Block block = blocks[task / key_heads];
    const int64_t head = task % key_heads, keys = block.keys, prior = keys - block.queries;
    const int64_t *seen = indices + block.start, *own = seen + prior;
    // The query heads that share a key head pose as rows.
    const int64_t rows = block.queries * sharing, group = sharing * width;
#define QUERIES(whole) (Matrix){whole + head * group, key_heads * group, 1}
#define KEYS(whole) (Matrix){whole + head * width, key_heads * width, 1}
    const Matrix q = {scratch + omp_get_thread_num() * room, width, 1}, o = from(q, rows, 0);
    const Matrix k = from(o, rows, 0), v = from(k, keys, 0);
    const Matrix weights = {from(v, keys, 0).at, keys, 1}, d_scores = from(weights, rows, 0);
    gather(q.at, QUERIES(query), own, block.queries, group);
    gather(k.at, KEYS(key), seen, keys, width);
    gather(v.at, KEYS(value), seen, keys, width);
    product(weights, q, transposed(k), rows, width, keys, false);
    for (int64_t row = 0; row < rows; row++) {
      const int64_t end = prior + row / sharing + 1;
      softmax(weights.at + row * keys, window && end > window ? end - window : 0, end, keys, scale);
    }
    if (!d_out) {
      product(o, weights, v, rows, keys, width, false);
      add_rows(QUERIES(out), o.at, own, block.queries, group);
      continue;
    }
    gather(o.at, QUERIES(d_out), own, block.queries, group);
    product(d_scores, o, transposed(v), rows, width, keys, false);
    for (int64_t row = 0; row < rows; row++)
      softmax_backward(d_scores.at + row * keys, weights.at + row * keys, keys, scale);
    // Each gradient takes the place of what is no longer needed.
    product(v, transposed(weights), o, keys, rows, width, false);
    product(o, d_scores, k, rows, keys, width, false);
    product(k, transposed(d_scores), q, keys, rows, width, false);
    add_rows(QUERIES(out), o.at, own, block.queries, group);
#pragma omp ordered  // Blocks share keys, and the sum must not depend on the threads.
    {
      add_rows(KEYS(d_key), k.at, seen, keys, width);
      add_rows(KEYS(d_value), v.at, seen, keys, width);
    }
  }
}
