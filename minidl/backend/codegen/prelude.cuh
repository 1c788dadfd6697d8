// What every generated kernel may use. It includes no header, which keeps NVRTC quick.
#define INLINE __device__ __forceinline__
typedef unsigned char u8;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

// 16-bit floats are only ever stored; arithmetic is on floats.
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

// A kernel's one parameter: addresses, sizes and numbers.
template <int N> struct Words { u64 word[N]; };
template <class T> INLINE T* pointer(u64 address) { return (T*)__cvta_global_to_generic(address); }

// In a graph, a kernel's blocks start while the kernels before it still run, which hides the time that a launch takes.
// So each kernel first waits for those to finish, and then lets the next one start.
INLINE void take_turn() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Two floats rounded into one word, `high` in its upper half.
INLINE u32 pair(bf16, float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    const u32 a = __float_as_uint(low), b = __float_as_uint(high);
    return (low != low ? 0x7fffu : (a + 0x7fffu + (a >> 16 & 1)) >> 16) |
           (high != high ? 0x7fffu : (b + 0x7fffu + (b >> 16 & 1)) >> 16) << 16;
#endif
}
#ifdef __CUDA_ARCH__
INLINE u32 half_bits(float x) { unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
INLINE float half_value(unsigned short h) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
#endif
INLINE u32 pair(f16, float low, float high) { return half_bits(low) | half_bits(high) << 16; }
INLINE float lower(bf16, u32 word) { return __uint_as_float(word << 16); }
INLINE float upper(bf16, u32 word) { return __uint_as_float(word & 0xffff0000u); }
INLINE float lower(f16, u32 word) { return half_value(word & 0xffffu); }
INLINE float upper(f16, u32 word) { return half_value(word >> 16); }
INLINE float rounded(bf16 type, float x) { return __uint_as_float(pair(type, 0.0f, x)); }
INLINE float rounded(f16, float x) { return half_value(half_bits(x)); }

template <class T> INLINE T load(const T* p) { return *p; }
INLINE float load(const f16* p) { return lower(f16(), p->bits); }
INLINE float load(const bf16* p) { return lower(bf16(), p->bits); }
template <class T> INLINE void store(T* p, T x) { *p = x; }
INLINE void store(f16* p, float x) { p->bits = half_bits(x); }
INLINE void store(bf16* p, float x) { p->bits = pair(bf16(), x, 0.0f); }

// N neighbours, moved in accesses of up to 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T item[N]; };

// LAST says that nothing will read these bytes again, so that the cache gives them up before those that are needed.
template <bool LAST = false, class T, int N> INLINE void load_vector(const T* p, T (&x)[N]) {
    Pack<T, N> pack;
#ifdef __CUDA_ARCH__
    if constexpr (LAST && sizeof(pack) == 16) {
        u32 w[4];
        asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(p));
        memcpy(&pack, w, 16);
    } else
#endif
        pack = *(const Pack<T, N>*)p;
#pragma unroll
    for (int k = 0; k < N; ++k) x[k] = pack.item[k];
}
template <class T, int N> INLINE void store_vector(T* p, const T (&x)[N]) {
    Pack<T, N> pack;
#pragma unroll
    for (int k = 0; k < N; ++k) pack.item[k] = x[k];
    *(Pack<T, N>*)p = pack;
}
#define HALF_VECTORS(Half)                                                                           \
    template <bool LAST = false, int N> INLINE void load_vector(const Half* p, float (&x)[N]) {      \
        u32 words[N / 2];                                                                            \
        load_vector<LAST>((const u32*)p, words);                                                     \
        _Pragma("unroll") for (int k = 0; k < N / 2; ++k)                                            \
            x[2 * k] = lower(Half(), words[k]), x[2 * k + 1] = upper(Half(), words[k]);              \
    }                                                                                                \
    template <int N> INLINE void store_vector(Half* p, const float (&x)[N]) {                        \
        u32 words[N / 2];                                                                            \
        _Pragma("unroll") for (int k = 0; k < N / 2; ++k) words[k] = pair(Half(), x[2 * k], x[2 * k + 1]); \
        store_vector((u32*)p, words);                                                                \
    }
HALF_VECTORS(f16)
HALF_VECTORS(bf16)

// CUDA's fmax and fmin drop a NaN; these keep it, as NumPy does.
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
INLINE float maximum(float a, float b) { float y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
#endif
template <class T> INLINE T relu(T x) { return maximum(x, T(0)); }
template <class T> INLINE T sign(T x) { return x != x ? x : T((x > T(0)) - (x < T(0))); }
template <class T> INLINE T invert(T x) { return ~x; }
INLINE bool invert(bool x) { return !x; }
template <class T> INLINE T softplus(T x) { return relu(x) + log1p(exp(-fabs(x))); }
template <class T> INLINE T fast_exp(T x) { return exp(x); }
template <class T> INLINE T quick_divide(T a, T b) { return a / b; }
template <class T> INLINE T quick_sqrt(T x) { return sqrt(x); }
template <class T> INLINE T rounded_multiply(T a, T b) { return a * b; }
#ifdef __CUDA_ARCH__
INLINE float rounded_multiply(float a, float b) { return __fmul_rn(a, b); }
INLINE double rounded_multiply(double a, double b) { return __dmul_rn(a, b); }
INLINE float fast_exp(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.44269504f)); return y; }
INLINE float quick_divide(float a, float b) { float y; asm("div.full.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
INLINE float quick_sqrt(float x) { float y; asm("sqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
#endif

template <class T> INLINE T sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }
template <class T> INLINE T normal_cdf(T x) { return T(0.5) + T(0.5) * erf(x * T(0.7071067811865476)); }
#ifdef __CUDA_ARCH__
// Activations take most of the time of the kernels that they are in, so these two use the hardware's approximations.
INLINE float reciprocal(float x) { float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
INLINE float sigmoid(float x) { return reciprocal(1.0f + fast_exp(-x)); }
INLINE float normal_cdf(float x) {  // Abramowitz and Stegun, 26.2.17. Its slope shares the exponential.
    const float t = reciprocal(fmaf(0.2316419f, fabsf(x), 1.0f));
    const float series = fmaf(t, fmaf(t, fmaf(t, fmaf(t, 0.5307027145f, -0.7265760135f), 0.7107068705f), -0.142248368f), 0.127414796f);
    const float tail = __fmul_rn(t * series, fast_exp(-0.5f * x * x));
    return x > 0 ? 1.0f - tail : tail;
}
#endif

// The templates serve integers; the overloads below them, floats. Division and remainder follow Python's signs.
template <class T> INLINE T absolute(T x) { return x < T(0) ? T(-x) : x; }
template <class T> INLINE T round_down(T x) { return x; }
template <class T> INLINE bool is_finite(T) { return true; }
template <class T> INLINE T floor_remainder(T a, T b) {
    const T r = b == 0 ? T(0) : T(a % b);
    return r != 0 && (r < 0) != (b < 0) ? T(r + b) : r;
}
template <class T> INLINE T floor_divide(T a, T b) { return b == 0 ? T(0) : T(a / b - (a % b != 0 && (a < 0) != (b < 0))); }
template <class T> INLINE T power(T base, T exponent) {
    if (exponent < 0 && absolute(base) != 1) return 0;
    u64 result = 1, square = base;
    for (u64 left = absolute((i64)exponent); left; left >>= 1, square *= square) result *= left & 1 ? square : 1;
    return T(result);
}
#define FLOAT_FUNCTIONS(T)                                                                                  \
    INLINE T absolute(T x) { return fabs(x); }                                                              \
    INLINE T round_down(T x) { return floor(x); }                                                           \
    INLINE bool is_finite(T x) { return isfinite(x); }                                                      \
    INLINE T floor_remainder(T a, T b) { const T r = fmod(a, b); return r != 0 && (r < 0) != (b < 0) ? r + b : r; } \
    INLINE T floor_divide(T a, T b) {                                                                       \
        const T r = fmod(a, b);                                                                             \
        return b == 0 ? a / b : rint((a - r) / b) - T(r != 0 && (r < 0) != (b < 0));                        \
    }                                                                                                       \
    INLINE T power(T base, T exponent) { return pow(base, exponent); }
FLOAT_FUNCTIONS(float)
FLOAT_FUNCTIONS(double)

// The first two words of Philox4x32-10 (Salmon et al., 2011) for the counter (position, draw).
INLINE i64 philox(u64 seed, u64 draw, u64 position) {
    u32 a = position, b = position >> 32, c = draw, d = draw >> 32, key0 = seed, key1 = seed >> 32;
#pragma unroll
    for (int turn = 0; turn < 10; ++turn, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u) {
        const u64 first = (u64)a * 0xD2511F53u, second = (u64)c * 0xCD9E8D57u;
        a = (u32)(second >> 32) ^ b ^ key0, b = second, c = (u32)(first >> 32) ^ d ^ key1, d = first;
    }
    return a | (u64)b << 32;
}

// In a batch, each entry of a launch's table is: first block | body << 32 | first word of its arguments << 48.
INLINE u64 find_entry(const u64* word, int launch) {
    const u64* table = word + (u32)word[launch];
    u32 low = 0, high = word[launch] >> 32;
    while (high - low > 1) {
        const u32 middle = (low + high) / 2;
        if ((u32)table[middle] <= blockIdx.x) low = middle; else high = middle;
    }
    return table[low];
}
