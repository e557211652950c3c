#include <math.h>
#include <stdint.h>
#include <string.h>

static inline float from_bits(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
static inline uint32_t to_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }

// For x <= 0, within 3e-7 of e^x or below 2e-38. The compiler cannot vectorise expf.
static inline float exponential(float x) {
  const float rounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the last bits.
  x = x < -87 ? -87 : x;
  float shifted = x * 1.44269504f + rounder, twos = shifted - rounder;
  float r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
  float high = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f));
  float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * high)));
  return series * from_bits((to_bits(shifted) + 127) << 23);
}

static inline float sigmoid(float x) {
  const float small = exponential(-fabsf(x));
  return (x < 0 ? small : 1) / (1 + small);
}
