// A number as a tensor holds it. BFLOAT16 is 0 or 1. All arithmetic is in float32.

#include "exponential.h"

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
