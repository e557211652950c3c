// Matmuls on all threads.

#include <omp.h>

#include "product.h"

// For fewer multiplications than this, waking the other threads costs more than it saves.
#define WORTH_THREADS 200000
// A thread takes a block of the output of at most this size at a time.
#define BLOCK_ROWS 600
#define BLOCK_COLUMNS 192

// y = x @ b, or += with `add`. Each has the strides that follow it.
void matmul(char *y, int64_t y_row, stored *x, int64_t x_row, int64_t x_column, stored *b,
            int64_t b_row, int64_t b_column, int64_t rows, int64_t depth, int64_t columns,
            int64_t add, int64_t is_narrow) {
  const Output out = {y, y_row, is_narrow};
  const Matrix left = {x, x_row, x_column}, right = {b, b_row, b_column};
  int64_t height = even_part(rows, BLOCK_ROWS), width = BLOCK_COLUMNS;
  const int64_t wanted = 6 * omp_get_max_threads();
#define BLOCKS ((rows + height - 1) / height * ((columns + width - 1) / width))
  while (BLOCKS < wanted && width % (2 * PANEL) == 0) width /= 2;
  while (BLOCKS < wanted && height > 128) height = (height + 1) / 2;
#pragma omp parallel for collapse(2) schedule(dynamic) if (rows * depth * columns > WORTH_THREADS)
  for (int64_t j = 0; j < columns; j += width)
    for (int64_t i = 0; i < rows; i += height)
      product(within(out, i, j), from(left, i, 0), from(right, 0, j), least(height, rows - i),
              depth, least(width, columns - j), add);
}

// Lays out a contiguous matrix of [columns, depth] in panels of bfloat16, and says if that lost no
// digit. From float32 they are narrow panels.
void narrow_panels(word *b, bool *is_exact, stored *matrix, int64_t depth, int64_t columns) {
  const Matrix source = {matrix, 1, depth};
  word lost = 0;
#pragma omp parallel for reduction(| : lost)
  for (int64_t j = 0; j < columns; j += PANEL) {
    word *own = b + j * depth / 2;
    if (BFLOAT16) pack(own, from(source, 0, j), depth, least(PANEL, columns - j));
    else
      for (int64_t k = 0; k < depth; k += 256) {
        word packed[256 * PANEL];
        pack(packed, from(source, k, j), least(256, depth - k), least(PANEL, columns - j));
        for (int64_t i = 0; i < least(256, depth - k); i++)
          for (int n = 0; n < LANES; n++) {
            const word low = packed[i * PANEL + n], high = packed[i * PANEL + n + LANES];
            *own++ = low >> 16 | high, lost |= low | high;
          }
      }
  }
  *is_exact = !(lost & 0xffff);
}

// y = x @ b, or += with `add`, where b is from `narrow_panels`. x and y are contiguous.
void narrow_matmul(char *y, stored *x, const word *b, int64_t rows, int64_t depth,
                   int64_t columns, int64_t add) {
  const Output out = {y, columns, BFLOAT16};
  const Matrix left = {x, depth, 1};
  const int64_t words = depth / PER_WORD, bytes = 2 * PANEL * depth;
  const int64_t height = even_part(rows, ROWS - 1 + 65536 / words);  // They fit the second cache.
  const int64_t runs = (height + ROWS - 1) / ROWS, step = bytes / words / runs + 1;
#pragma omp parallel for collapse(2) schedule(guided, 2) if (depth * columns > WORTH_THREADS / 8)
  for (int64_t i = 0; i < rows; i += height)
    for (int64_t j = 0; j < columns; j += PANEL) {
      const Panel panel = {b + j * depth / 2, words, least(PANEL, columns - j)};
      const Ahead next = {(const char *)panel.at + bytes, runs, step * words, step};
      tiles(within(out, i, j), from(left, i, 0), least(height, rows - i), panel, next, add,
            BFLOAT16 ? WHOLE : NARROW);
    }
}
