// The number formats and scalar functions of accc's kernels, in OpenCL C 1.2.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define ACCC_INLINE static inline __attribute__((always_inline))

// Vectors are named by their format and lanes, since OpenCL's own `float16` and `int8` are also
// the names of number formats.
#define ACCC_VECTORS(TYPE, NAME) \
  typedef TYPE##2 NAME##x2;      \
  typedef TYPE##4 NAME##x4;      \
  typedef TYPE##8 NAME##x8;      \
  typedef TYPE##16 NAME##x16;
ACCC_VECTORS(float, float32)
ACCC_VECTORS(uchar, bits8)
ACCC_VECTORS(ushort, bits16)
ACCC_VECTORS(uint, bits32)
ACCC_VECTORS(ulong, bits64)

// The 16-bit floats are only stored, which needs no extension. Arithmetic is in float.
typedef struct { ushort bits; } accc_float16;
typedef struct { ushort bits; } bfloat16;
#define float16 accc_float16
#define int8 char
#define int16 short
#define int32 int
#define int64 long
#define uint8 uchar
#define uint16 ushort
#define uint32 uint
#define uint64 ulong

ACCC_INLINE __attribute__((overloadable)) float to_float(float16 x) {
  return vload_half(0, (const half*)&x.bits);
}
ACCC_INLINE __attribute__((overloadable)) float to_float(bfloat16 x) {
  return as_float((uint)x.bits << 16);
}
ACCC_INLINE float16 to_float16(float x) {
  float16 y;
  vstore_half_rte(x, 0, (half*)&y.bits);
  return y;
}
ACCC_INLINE bfloat16 to_bfloat16(float x) {
  const uint bits = as_uint(x);
  bfloat16 y;
  y.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return y;
}

// Unlike fmax and fmin, these pass a NaN on. They take vectors too.
#define maximum(a, b) (((a) < (b)) | ((b) != (b)) ? (b) : (a))
#define minimum(a, b) (((b) < (a)) | ((b) != (b)) ? (b) : (a))
#define divide(a, b) ((b) == 0 ? 0 : (a) / (b))
#define magnitude(a) ((a) > 0 ? (a) : -(a))
ACCC_INLINE int clamp_index(long i, int limit) { return i < 0 ? -1 : i > limit ? limit : (int)i; }

// OpenCL overloads its functions, where C has one for each format.
#define acosf acos
#define acoshf acosh
#define asinf asin
#define asinhf asinh
#define atanf atan
#define atan2f atan2
#define atanhf atanh
#define cbrtf cbrt
#define ceilf ceil
#define copysignf copysign
#define cosf cos
#define coshf cosh
#define erff erf
#define erfcf erfc
#define expf exp
#define exp2f exp2
#define expm1f expm1
#define fabsf fabs
#define floorf floor
#define fmaf fma
#define fmaxf fmax
#define fminf fmin
#define fmodf fmod
#define logf log
#define log1pf log1p
#define log2f log2
#define powf pow
#define rintf rint
#define rsqrtf rsqrt
#define sinf sin
#define sinhf sinh
#define sqrtf sqrt
#define tanf tan
#define tanhf tanh
#define truncf trunc
