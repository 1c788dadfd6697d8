// The reductions. Each starts empty, takes elements with add(), is closed with settle(), and then merges with others.
// The order of merges is fixed, so the same input gives the same bits.

template <class T> INLINE T lowest() { return T(-1) < T(0) ? T(1ull << (8 * sizeof(T) - 1)) : T(0); }
template <> INLINE float lowest<float>() { return __uint_as_float(0xff800000u); }
template <> INLINE double lowest<double>() { return lowest<float>(); }

template <class T> struct Sum {
    T total = 0;
    INLINE void add(T x) { total += x; }
    INLINE void settle() {}
    INLINE void merge(const Sum& other) { total += other.total; }
    INLINE T part0() const { return total; }
};

template <class T> struct alignas(sizeof(T) < 4 ? 4 : sizeof(T)) Max {
    T top = lowest<T>();
    INLINE void add(T x) { top = maximum(top, x); }
    INLINE void settle() {}
    INLINE void merge(const Max& other) { add(other.top); }
    INLINE T part0() const { return top; }
};

template <class T, class Index> struct Argmax {
    T top = lowest<T>();
    Index place = ~lowest<Index>();
    INLINE void add(T x, Index at) {
        const bool wins = top != top ? x != x && at < place : !(x <= top) || (x == top && at < place);
        top = wins ? x : top, place = wins ? at : place;
    }
    INLINE void settle() {}
    INLINE void merge(const Argmax& other) { add(other.top, other.place); }
    INLINE T part0() const { return top; }
    INLINE Index part1() const { return place; }
};

template <class T> struct Softmax {
    // Finite, so that an element of -inf adds exp(-inf) and not exp(NaN).
    T top = sizeof(T) == 4 ? T(-3.4028234663852886e38) : T(-1.7976931348623157e308), total = 0;
    INLINE void add(T x, T weight = 1) {
        const T scale = fast_exp(-fabs(x - top));
        total = x > top ? total * scale + weight : weight * scale + total;
        top = maximum(top, x);
    }
    // A vector of elements rescales the total only once.
    template <int N> INLINE void add(const T (&x)[N]) {
        const T before = top;
#pragma unroll
        for (int k = 0; k < N; ++k) top = maximum(top, x[k]);
        total *= fast_exp(before - top);
#pragma unroll
        for (int k = 0; k < N; ++k) total += fast_exp(x[k] - top);
    }
    INLINE void settle() {}
    INLINE void merge(const Softmax& other) { add(other.top, other.total); }
    INLINE T part0() const { return top; }
    INLINE T part1() const { return total + (top - top); }  // An element of +inf gives exp(inf - inf), which is NaN.
};

template <class T> struct Moments {
    // Until it is settled, `mean` is the thread's first element, and the sums are of deviations from that.
    T count = 0, mean = 0, sum = 0, squares = 0;
    INLINE void add(T x) {
        mean = count == 0 ? x : mean;
        count += 1, sum += x - mean, squares += (x - mean) * (x - mean);
    }
    INLINE void settle() {
        const T shift = count == 0 ? T(0) : quick_divide(sum, count);
        mean += shift, squares = relu(squares - shift * sum), sum = 0;
    }
    INLINE void merge(const Moments& other) {  // Chan, Golub and LeVeque's update.
        const T share = other.count == 0 ? T(0) : count == 0 ? T(1) : quick_divide(other.count, count + other.count);
        const T gap = other.mean - mean;
        squares += other.squares + count * share * gap * gap, mean += share * gap, count += other.count;
    }
    INLINE T part0() const { return count == 0 ? sum / count : mean; }
    INLINE T part1() const { return squares / count; }
};

template <int FIRST, int END, class R> INLINE void merge_in_warp(R& state) {
#pragma unroll
    for (int offset = FIRST; offset < END; offset *= 2) {
        u32 words[sizeof(R) / 4];
        memcpy(words, &state, sizeof(R));
#pragma unroll
        for (int w = 0; w < (int)sizeof(R) / 4; ++w) words[w] = __shfl_xor_sync(0xffffffffu, words[w], offset);
        R other;
        memcpy(&other, words, sizeof(R));
        state.merge(other);
    }
}

// Merges the states of LANES threads that lie STRIDE apart, and leaves the result in all of them.
template <int LANES, int STRIDE, class R, int N> INLINE void merge_lanes(R (&state)[N], void* memory) {
    static_assert(STRIDE <= 32, "A warp must hold a thread of each state that its block merges.");
    constexpr int SPAN = LANES * STRIDE, WARPS = SPAN / 32;
#pragma unroll
    for (int k = 0; k < N; ++k) merge_in_warp<STRIDE, (SPAN < 32 ? SPAN : 32)>(state[k]);
    if constexpr (WARPS > 1) {
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = warp / WARPS * WARPS;
        R* shared = (R*)memory + lane % STRIDE;
#pragma unroll
        for (int k = 0; k < N; ++k)
            if (lane < STRIDE) shared[(warp * N + k) * STRIDE] = state[k];
        __syncthreads();
#pragma unroll
        for (int k = 0; k < N; ++k) {
            state[k] = R();
            for (int w = lane / STRIDE; w < WARPS; w += 32 / STRIDE) state[k].merge(shared[((first + w) * N + k) * STRIDE]);
            merge_in_warp<STRIDE, 32>(state[k]);
        }
        __syncthreads();
    }
}
