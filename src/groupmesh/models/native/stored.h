// A number as a tensor holds it. BFLOAT16 is 0 or 1. All arithmetic is in float32.

#include "exponential.h"

static inline float from_bfloat16(uint16_t x) { return from_bits((uint32_t)x << 16); }
static inline uint16_t to_bfloat16(float x) {
  uint32_t bits = to_bits(x);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000) >> 16;
}

#if BFLOAT16
typedef uint16_t stored;
#else
typedef float stored;
#endif
static inline float wide(stored x) { return BFLOAT16 ? from_bfloat16(x) : x; }
static inline stored narrow(float x) { return BFLOAT16 ? to_bfloat16(x) : x; }
