// RMSNorm, SwiGLU, RoPE and logprobs, for the engine and the trainer. Given `d_out`, the gradient
// of its output, a kernel writes that of its input to `out`. A NaN stays one.

#include "stored.h"

// For fewer numbers than this, waking the other threads costs more than it saves.
#define WORTH_THREADS 32768

void rms_norm(stored *out, const stored *d_out, const stored *x, const stored *weight,
              int64_t rows, int64_t size, double epsilon) {
#pragma omp parallel for if (rows * size > WORTH_THREADS)
  for (int64_t row = 0; row < rows; row++) {
    const stored *in = x + row * size;
    stored *own = out + row * size;
    float squares = 0, along = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < size; i++) squares += wide(in[i]) * wide(in[i]);
    const float factor = 1 / sqrtf(squares / size + (float)epsilon);
    if (!d_out) {
#pragma omp simd
      for (int64_t i = 0; i < size; i++) own[i] = narrow(wide(in[i]) * factor * wide(weight[i]));
      continue;
    }
    const stored *slope = d_out + row * size;
#pragma omp simd reduction(+ : along)
    for (int64_t i = 0; i < size; i++) along += wide(slope[i]) * wide(weight[i]) * wide(in[i]);
    along = along * factor * factor / size;
#pragma omp simd
    for (int64_t i = 0; i < size; i++)
      own[i] = narrow((wide(slope[i]) * wide(weight[i]) - wide(in[i]) * along) * factor);
  }
}

// Each row of `both` is `size` gates and as many values.
void swiglu(stored *out, const stored *d_out, const stored *both, int64_t rows, int64_t size) {
#pragma omp parallel for if (rows * size > WORTH_THREADS / 4)
  for (int64_t row = 0; row < rows; row++) {
    const stored *gates = both + 2 * row * size, *ups = gates + size;
    if (!d_out)
#pragma omp simd
      for (int64_t i = 0; i < size; i++) {
        const float gate = wide(gates[i]);
        out[row * size + i] = narrow(gate * sigmoid(gate) * wide(ups[i]));
      }
    else
#pragma omp simd
      for (int64_t i = 0; i < size; i++) {
        const float gate = wide(gates[i]), open = sigmoid(gate);
        const float slope = wide(d_out[row * size + i]) * open;
        out[2 * row * size + i] = narrow(slope * wide(ups[i]) * (1 + gate * (1 - open)));
        out[(2 * row + 1) * size + i] = narrow(slope * gate);
      }
  }
}

// Rotates x of [rows, heads, width], or with `backward` a gradient. `out` may be x. Each is
// followed by the stride of its rows.
void rope(stored *out, int64_t out_row, const stored *x, int64_t x_row, const stored *cos,
          const stored *sin, int64_t rows, int64_t heads, int64_t width, int64_t backward) {
  const int64_t half = width / 2;
#pragma omp parallel for if (rows * heads * width > WORTH_THREADS)
  for (int64_t row = 0; row < rows; row++) {
    const stored *c = cos + row * width, *s = sin + row * width;
    const stored *to_first = backward ? s + half : s, *to_second = backward ? s : s + half;
    for (int64_t head = 0; head < heads; head++) {
      const stored *in = x + row * x_row + head * width;
      stored *own = out + row * out_row + head * width;
#pragma omp simd
      for (int64_t i = 0; i < half; i++) {
        const float first = wide(in[i]), second = wide(in[half + i]);
        own[i] = narrow(first * wide(c[i]) + second * wide(to_first[i]));
        own[half + i] = narrow(second * wide(c[half + i]) + first * wide(to_second[i]));
      }
    }
  }
}

// Below e^-60 a weight changes no sum, and its products would be subnormal, which is slow.
static inline float weight_of(float gap) { return gap < -60 ? 0 : exponential(gap); }

// For each row of logits, the target's logprob and the entropy of softmax(logits / temperature).
// The row becomes the gradient of the negated logprob, by the divided logits.
void log_probs(float *out, float *entropy, stored *logits, const int64_t *targets, int64_t rows,
               int64_t size, double temperature) {
  const float scale = 1 / temperature;
#pragma omp parallel for if (rows * size > WORTH_THREADS)
  for (int64_t row = 0; row < rows; row++) {
    stored *own = logits + row * size;
    float top = -INFINITY;
#pragma omp simd reduction(max : top)
    for (int64_t i = 0; i < size; i++) top = wide(own[i]) > top ? wide(own[i]) : top;
    double total = 0, moment = 0;
    for (int64_t start = 0; start < size; start += 1024) {  // Or small terms would be lost.
      const int64_t end = start + 1024 < size ? start + 1024 : size;
      float sum = 0, weighted = 0;
#pragma omp simd reduction(+ : sum, weighted)
      for (int64_t i = start; i < end; i++) {
        const float gap = (wide(own[i]) - top) * scale, weight = weight_of(gap);
        sum += weight, weighted += weight == 0 ? 0 : weight * gap;
      }
      total += sum, moment += weighted;
    }
    const double log_prob = (wide(own[targets[row]]) - top) * scale - log(total);
    const float share = 1 / total;
    out[row] = log_prob, entropy[row] = log(total) - moment / total;
#pragma omp simd
    for (int64_t i = 0; i < size; i++)
      own[i] = narrow(weight_of((wide(own[i]) - top) * scale) * share);
    // Before the rounding, in which a near certain token's gradient would be lost.
    own[targets[row]] = narrow(expm1(log_prob));
  }
}
