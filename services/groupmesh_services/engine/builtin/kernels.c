// What a decoder does between its matmuls, for a CPU. kernels.py compiles it for one model, with
// BFLOAT16 (0 or 1), WIDTH (of a head), KV_HEADS and SHARING (query heads for each key head).
// All arithmetic is in float32, and a NaN stays one.

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "exponential.h"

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

#if BFLOAT16
typedef uint16_t stored;
static inline float wide(stored x) { return from_bits((uint32_t)x << 16); }
static inline stored narrow(float x) {
  uint32_t bits = to_bits(x);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000) >> 16;
}
#else
typedef float stored;
static inline float wide(stored x) { return x; }
static inline stored narrow(float x) { return x; }
#endif

void rms_norm(stored *out, const stored *x, const stored *weight, int64_t rows, int64_t size,
          double epsilon) {
#pragma omp parallel for if (rows * size > WORTH_THREADS)
  for (int64_t row = 0; row < rows; row++) {
    const stored *in = x + row * size;
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < size; i++) squares += wide(in[i]) * wide(in[i]);
    float factor = 1 / sqrtf(squares / size + (float)epsilon);
#pragma omp simd
    for (int64_t i = 0; i < size; i++)
      out[row * size + i] = narrow(wide(in[i]) * factor * wide(weight[i]));
  }
}

void swiglu(stored *out, const stored *both, int64_t rows, int64_t size) {
#pragma omp parallel for if (rows * size > WORTH_THREADS)
  for (int64_t row = 0; row < rows; row++) {
    const stored *gates = both + 2 * row * size, *ups = gates + size;
#pragma omp simd
    for (int64_t i = 0; i < size; i++) {
      const float x = wide(gates[i]);
      out[row * size + i] = narrow(x * sigmoid(x) * wide(ups[i]));
    }
  }
}

void rope(stored *qkv, const stored *cos, const stored *sin, int64_t rows) {
#pragma omp parallel for if (rows * ROW > WORTH_THREADS)
  for (int64_t row = 0; row < rows; row++) {
    const stored *c = cos + row * WIDTH, *s = sin + row * WIDTH;
    for (int head = 0; head < HEADS + KV_HEADS; head++) {
      stored *x = qkv + row * ROW + head * WIDTH;
#pragma omp simd
      for (int i = 0; i < WIDTH / 2; i++) {
        int j = i + WIDTH / 2;
        float first = wide(x[i]), second = wide(x[j]);
        x[i] = narrow(first * wide(c[i]) + second * wide(s[i]));
        x[j] = narrow(second * wide(c[j]) + first * wide(s[j]));
      }
    }
  }
}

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
// Outputs that are gathered before they are added.
#define SPAN 256

static inline void times_panel(float *out, int64_t stride, const float *in, int64_t size,
                               const float *panel) {
  vector sums[ROWS][PANEL / LANES] = {0}, factor;
  for (int64_t i = 0; i < size; i++)
    for (int v = 0; v < PANEL / LANES; v++) {
      memcpy(&factor, panel + i * PANEL + v * LANES, sizeof factor);
      __builtin_prefetch(panel + (i + 64) * PANEL);
      for (int row = 0; row < ROWS; row++) sums[row][v] += in[row * size + i] * factor;
    }
  for (int row = 0; row < ROWS; row++) memcpy(out + row * stride, sums[row], sizeof sums[row]);
}

// y[places] += x[places] @ down @ up, where `rank` is a whole number of panels.
void adapt(stored *y, const stored *x, const int64_t *places, int64_t count, const float *down,
           const float *up, int64_t inputs, int64_t rank, int64_t outputs) {
#pragma omp parallel for if (count > ROWS)
  for (int64_t first = 0; first < count; first += ROWS) {
    const int rows = count - first < ROWS ? count - first : ROWS;
    float in[ROWS][inputs], low[ROWS][rank], out[ROWS][SPAN];
    for (int row = 0; row < ROWS; row++) {
      const stored *own = x + places[first + (row < rows ? row : 0)] * inputs;
      for (int64_t i = 0; i < inputs; i++) in[row][i] = wide(own[i]);
    }
    for (int64_t at = 0; at < rank; at += PANEL)
      times_panel(&low[0][at], rank, &in[0][0], inputs, down + at * inputs);
    for (int64_t start = 0; start < outputs; start += SPAN) {
      const int span = outputs - start < SPAN ? outputs - start : SPAN;
      for (int at = 0; at < span; at += PANEL)
        times_panel(&out[0][at], SPAN, &low[0][0], rank, up + (start + at) * rank);
      for (int row = 0; row < rows; row++) {
        stored *own = y + places[first + row] * outputs + start;
        for (int i = 0; i < span; i++) own[i] = narrow(wide(own[i]) + out[row][i]);
      }
    }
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
