// A decoder's attention and adapters, for a CPU. kernels.py compiles it for one model, with
// BFLOAT16 (0 or 1), WIDTH (of a head), KV_HEADS and SHARING (query heads for each key head).
// All arithmetic is in float32, and a NaN stays one.

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "stored.h"

#define HEADS (KV_HEADS * SHARING)
// A token's queries, keys and values.
#define ROW ((HEADS + 2 * KV_HEADS) * WIDTH)
// Positions that attention scores at a time.
#define TILE 64
// For fewer numbers than this, waking the other threads costs more than it saves.
#define WORTH_THREADS 32768

#if __AVX512F__ && WIDTH % 32 == 0
#define LANES 16
#elif __AVX__ && WIDTH % 16 == 0
#define LANES 8
#elif WIDTH % 8 == 0
#define LANES 4
#else
#define LANES 1
#endif
#define VECTORS (WIDTH / LANES)
typedef float vector __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

// `Operations.delta_step`, which adds to `out`. Each matrix comes from memory once.
void delta_step(float *out, float *matrices, const float *both, const float *values,
                const float *decay, const float *beta, int64_t count, int64_t rows, int64_t size) {
#pragma omp parallel for if (count * rows * size > WORTH_THREADS)
  for (int64_t n = 0; n < count; n++) {
    float *matrix = matrices + n * rows * size, *own = out + n * size, change[size];
    const float *key = both + 2 * n * rows, *query = key + rows, kept = decay[n];
    memcpy(change, values + n * size, sizeof change);
    for (int64_t row = 0; row < rows; row++)
#pragma omp simd
      for (int64_t i = 0; i < size; i++) change[i] -= kept * key[row] * matrix[row * size + i];
    for (int64_t row = 0; row < rows; row++) {
      const float rate = beta[n] * key[row], weight = query[row];
      float *line = matrix + row * size;
#pragma omp simd
      for (int64_t i = 0; i < size; i++) {
        line[i] = kept * line[i] + rate * change[i];
        own[i] += weight * line[i];
      }
    }
  }
}

// An adapter's factors come in panels of this many columns, and meet this many rows at a time.
#define PANEL 16
#define ROWS (LANES == PANEL ? 8 : 4)
// Rows whose low-rank activations are held at once.
#define HELD 64

// Lays out a matrix of [columns, depth] as [panels, depth, PANEL], filled up with zeros.
void in_panels(float *panels, const float *matrix, int64_t columns, int64_t depth) {
  if (columns % PANEL) memset(panels + columns / PANEL * PANEL * depth, 0, 4 * PANEL * depth);
  for (int64_t j = 0; j < columns; j++)
    for (int64_t i = 0; i < depth; i++)
      panels[(j / PANEL * depth + i) * PANEL + j % PANEL] = matrix[j * depth + i];
}

static inline void times_panel(float out[ROWS][PANEL], const float *in, int64_t stride,
                               int64_t depth, const float *panel) {
  vector sums[ROWS][PANEL / LANES] = {0}, factor;
  for (int64_t i = 0; i < depth; i++) {
    __builtin_prefetch(panel + (i + 64) * PANEL);
    for (int v = 0; v < PANEL / LANES; v++) {
      memcpy(&factor, panel + i * PANEL + v * LANES, sizeof factor);
      for (int row = 0; row < ROWS; row++) sums[row][v] += in[row * stride + i] * factor;
    }
  }
  memcpy(out, sums, sizeof sums);
}

// One of the layers that are computed as one. It has `width` outputs from the `first` on.
typedef struct { const float *down, *up; int64_t rank, first, width; } Layer;

// y[places] += scale * x[places] @ down @ up for each layer. `ranks` is their sum, each in whole
// panels. Threads share out the rows for `down`, and the panels of `up`, which is the larger.
void adapt(stored *y, const stored *x, const int64_t *places, int64_t total, const Layer *layers,
           int64_t count, int64_t ranks, int64_t inputs, int64_t outputs, double scale) {
  float low[HELD][ranks];
#pragma omp parallel
  for (int64_t start = 0; start < total; start += HELD) {
    const int64_t held = total - start < HELD ? total - start : HELD, *own = places + start;
    float out[ROWS][PANEL];
#pragma omp for
    for (int64_t top = 0; top < held; top += ROWS) {
      float in[ROWS][inputs];
      for (int row = 0; row < ROWS; row++) {
        const stored *from = x + own[top + row < held ? top + row : top] * inputs;
        for (int64_t i = 0; i < inputs; i++) in[row][i] = wide(from[i]);
      }
      for (int64_t n = 0, at = 0; n < count; n++)
        for (int64_t j = 0; j < layers[n].rank; j += PANEL, at += PANEL) {
          times_panel(out, in[0], inputs, inputs, layers[n].down + j * inputs);
          for (int row = 0; row < ROWS; row++)
            for (int i = 0; i < PANEL; i++) low[top + row][at + i] = out[row][i] * (float)scale;
        }
    }
    for (int64_t n = 0, at = 0; n < count; at += (layers[n++].rank + PANEL - 1) / PANEL * PANEL) {
      const Layer layer = layers[n];
#pragma omp for nowait
      for (int64_t j = 0; j < layer.width; j += PANEL)
        for (int64_t top = 0; top < held; top += ROWS) {
          times_panel(out, &low[top][at], ranks, layer.rank, layer.up + j * layer.rank);
          for (int row = 0; row < ROWS && top + row < held; row++) {
            stored *to = y + own[top + row] * outputs + layer.first + j;
            __builtin_prefetch(to + 4 * PANEL, 1);
            if (layer.width - j >= PANEL)
#pragma omp simd
              for (int i = 0; i < PANEL; i++) to[i] = narrow(wide(to[i]) + out[row][i]);
            else
              for (int i = 0; i < layer.width - j; i++) to[i] = narrow(wide(to[i]) + out[row][i]);
          }
        }
    }
#pragma omp barrier
  }
}

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "`place` takes a word's low half first");

// One of a head's vectors. In bfloat16 two share their words, so that each widens in one step.
static inline vector load(const stored *head, int v) {
  words x;
  memcpy(&x, head + (BFLOAT16 ? v & ~1 : v) * LANES, sizeof x);
  return (vector)(!BFLOAT16 ? x : v & 1 ? x & 0xffff0000 : x << 16);
}

// Where in the head a lane of that vector lies.
static inline int place(int v, int lane) {
  return BFLOAT16 ? (v & ~1) * LANES + 2 * lane + (v & 1) : v * LANES + lane;
}

// The queries that share a key head, and their softmax over the positions so far.
typedef struct {
  vector queries[SHARING][VECTORS], sums[SHARING][VECTORS];
  float tops[SHARING], totals[SHARING];
} Reader;

static void read_tile(Reader *reader, const stored *keys, const stored *values, int count) {
  float scores[SHARING][2 * TILE * LANES], *weights[SHARING];
  for (int at = 0; at < count; at++) {
    vector partial[SHARING] = {0};
    for (int v = 0; v < VECTORS; v++) {
      vector key = load(keys + at * WIDTH, v);
      __builtin_prefetch(values + at * WIDTH + v * LANES);
      for (int q = 0; q < SHARING; q++) partial[q] += reader->queries[q][v] * key;
    }
    for (int q = 0; q < SHARING; q++) memcpy(&scores[q][at * LANES], &partial[q], sizeof(vector));
  }
  vector sums[SHARING][VECTORS];
  for (int q = 0; q < SHARING; q++) {
    float *own = scores[q], top = reader->tops[q], total = 0;
    // Adding neighbours over the whole tile is several times faster than a sum for each key.
    for (int left = LANES / 2; left; left /= 2) {
      float *halved = own + 2 * count * left;
#pragma omp simd
      for (int i = 0; i < count * left; i++) halved[i] = own[2 * i] + own[2 * i + 1];
      own = halved;
    }
    weights[q] = own;
#pragma omp simd reduction(max : top)
    for (int at = 0; at < count; at++) top = own[at] > top ? own[at] : top;
#pragma omp simd reduction(+ : total)
    for (int at = 0; at < count; at++) total += own[at] = exponential(own[at] - top);
    float kept = exponential(reader->tops[q] - top);
    reader->tops[q] = top;
    reader->totals[q] = reader->totals[q] * kept + total;
    for (int v = 0; v < VECTORS; v++) sums[q][v] = reader->sums[q][v] * kept;
  }
  for (int at = 0; at < count; at++)
    for (int v = 0; v < VECTORS; v++) {
      vector value = load(values + at * WIDTH, v);
      __builtin_prefetch(keys + (count + at) * WIDTH + v * LANES);
      for (int q = 0; q < SHARING; q++) sums[q][v] += weights[q][at] * value;
    }
  memcpy(reader->sums, sums, sizeof sums);
}

// Keys and values of [2 * layers, KV_HEADS, length, WIDTH], with these strides for the first two.
typedef struct { stored *start; int64_t part, head, length; } Span;

static stored *within(Span span, int64_t part, int64_t head) {
  return span.start + part * span.part + head * span.head;
}

static void read_from(Reader *reader, Span span, int64_t layer, int64_t head, int64_t first) {
  for (int64_t at = first > 0 ? first : 0; at < span.length; at += TILE)
    read_tile(reader, within(span, 2 * layer, head) + at * WIDTH,
              within(span, 2 * layer + 1, head) + at * WIDTH,
              span.length - at < TILE ? span.length - at : TILE);
}

// A token's suffix ends with itself. Several may have one source in `qkv`, and one of them leads.
typedef struct { int64_t source, leads; Span prefix, suffix; } Token;

// Each token writes its key and value, and then those that lead attend for their source.
// `window` may be 0, and `sinks` NULL.
void attend(stored *out, const stored *qkv, int64_t layer, const Token *tokens, int64_t count,
            int64_t window, const stored *sinks) {
#pragma omp parallel
  {
#pragma omp for
    for (int64_t n = 0; n < count; n++)
      for (int kind = 0; kind < 2; kind++)
        for (int head = 0; head < KV_HEADS; head++) {
          Span suffix = tokens[n].suffix;
          memcpy(within(suffix, 2 * layer + kind, head) + (suffix.length - 1) * WIDTH,
                 qkv + tokens[n].source * ROW + (HEADS + kind * KV_HEADS + head) * WIDTH,
                 WIDTH * sizeof(stored));
        }
    // By head first, so that a prefix stays in the cache for all who share it.
#pragma omp for collapse(2) schedule(dynamic, 2)
    for (int64_t head = 0; head < KV_HEADS; head++)
      for (int64_t n = 0; n < count; n++) {
        if (!tokens[n].leads) continue;
        const stored *queries = qkv + tokens[n].source * ROW + head * SHARING * WIDTH;
        Reader reader = {0};
        for (int q = 0; q < SHARING; q++) {
          reader.tops[q] = sinks ? wide(sinks[head * SHARING + q]) : -INFINITY;
          reader.totals[q] = sinks ? 1 : 0;
          for (int v = 0; v < VECTORS; v++)
            reader.queries[q][v] = load(queries + q * WIDTH, v) * (1 / sqrtf(WIDTH));
        }
        const Span prefix = tokens[n].prefix, suffix = tokens[n].suffix;
        const int64_t first = window ? prefix.length + suffix.length - window : 0;
        read_from(&reader, prefix, layer, head, first);
        read_from(&reader, suffix, layer, head, first - prefix.length);
        stored *result = out + (tokens[n].source * HEADS + head * SHARING) * WIDTH;
        for (int q = 0; q < SHARING; q++)
          for (int v = 0; v < VECTORS; v++) {
            vector mean = reader.sums[q][v] / reader.totals[q];
            for (int i = 0; i < LANES; i++) result[q * WIDTH + place(v, i)] = narrow(mean[i]);
          }
      }
  }
}
