// A whole `Recurrence` in one launch. recurrence.py fills in what follows each dollar sign.
//
// A block owns UNITS columns of each gate, and keeps their weights in its registers for all steps. It takes the batch
// in tiles of ROWS rows. Rows are independent, so a tile waits only for the blocks that write its other columns.
typedef $element Element;
constexpr int WIDTH = $width, GATES = $gates, DEPTH = $depth, UNITS = $units;
constexpr int WARPS = 8, ROWS = 8, TILES = (GATES * UNITS + 15) / 16;
// A chunk is 64 bytes of the depth, and a lane holds 16 of them. The warps take the chunks in turn.
constexpr int OWNED = 16 / sizeof(Element), CHUNKS = (DEPTH + 4 * OWNED * WARPS - 1) / (4 * OWNED * WARPS);

// This lane's part of its warp's chunk number `chunk`, with zeros past the end.
template <int VECTOR, i64 STRIDE> INLINE void gather(const Element* line, bool exists, int chunk, u32 (&words)[4]) {
    const int first = ((chunk * WARPS + threadIdx.x / 32) * 4 + threadIdx.x % 4) * OWNED;
    Pack<Element, VECTOR> packs[OWNED / VECTOR] = {};
#pragma unroll
    for (int k = 0; k < OWNED; k += VECTOR)
        if (exists && first + k < DEPTH) packs[k / VECTOR] = *(const Pack<Element, VECTOR>*)(line + (first + k) * STRIDE);
    if constexpr (DEPTH % VECTOR != 0) {  // The last vector ends in a row's padding.
#pragma unroll
        for (int k = 0; k < OWNED; ++k)
            if (first + k >= DEPTH) packs[k / VECTOR].item[k % VECTOR] = {};
    }
    memcpy(words, packs, 16);
}

// sums (16 x 8) += a @ b. Both factors put the depth in the same order, so which order that is does not matter.
INLINE void multiply(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.$instruction.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The part of a float that TF32 drops. It is volatile, or the weights' parts would be kept in registers too.
INLINE u32 dropped(u32 bits) {
    u32 kept;
    asm volatile("and.b32 %0, %1, 0xffffe000;" : "=r"(kept) : "r"(bits));
    return __float_as_uint(__uint_as_float(bits) - __uint_as_float(kept));
}

// For floats, two more products restore the precision that TF32 lacks.
INLINE void accumulate(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    if constexpr (sizeof(Element) == 4) {
        multiply(sums, {dropped(a[0]), dropped(a[1]), dropped(a[2]), dropped(a[3])}, b);
        multiply(sums, a, {dropped(b[0]), dropped(b[1])});
    }
    multiply(sums, a, b);
}

INLINE void wait_for(const u32* arrivals, u32 count) {
    if (threadIdx.x == 0) {
        u32 seen;
        do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals) : "memory");
        while (seen < count);
    }
    __syncthreads();
}

INLINE void arrive(u32* arrivals) {
    __syncthreads();
    if (threadIdx.x == 0) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(arrivals) : "memory");
}

// Row 0 of an array, and the bytes from one row of time to the next.
struct Series {
    u64 start, step;
    template <class T> INLINE T* at(int time) const { return pointer<T>(start + time * step); }
};
struct Arguments {
    u64 length, batch, counters;
    Series weight, signal, slots[$slots];
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) recurrence(const __grid_constant__ Arguments arguments) {
    __shared__ float shares[WARPS][ROWS][TILES * 16 + 4];  // The padding spreads a warp's stores over the banks.
    const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2, batch = arguments.batch;

    u32 weights[TILES * 2][CHUNKS][4];
#pragma unroll
    for (int half = 0; half < TILES * 2; ++half) {
        const int gate = half * 8 / UNITS, unit = blockIdx.x * UNITS + half * 8 % UNITS + group;
        const Element* line = arguments.weight.at<Element>(0) + (i64)(gate * WIDTH + unit) * $weight_across;
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk)
            gather<$weight_vector, $weight_down>(line, gate < GATES && unit < WIDTH, chunk, weights[half][chunk]);
    }

    for (int time = 0; time < (int)arguments.length; ++time) {
        for (int top = blockIdx.y * ROWS; top < batch; top += gridDim.y * ROWS) {
            // Each thread finishes one element. Its operands need no other block, so they travel during the wait.
            const int own_row = threadIdx.x / UNITS % ROWS, own_unit = threadIdx.x % UNITS;
            const int row = min(top + own_row, batch - 1), column = min((int)blockIdx.x * UNITS + own_unit, WIDTH - 1);
            const bool inside = threadIdx.x < ROWS * UNITS && row - top == own_row && column % UNITS == own_unit;
$loads
            u32* arrivals = pointer<u32>(arguments.counters + top / ROWS * $counter_bytes);
            wait_for(arrivals, time * gridDim.x);

            const Element* line = arguments.signal.at<Element>(time) + (i64)(top + group) * $signal_down;
            float sums[TILES][4] = {};
            u32 signal[CHUNKS][4];
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; ++chunk) gather<$signal_vector, 1>(line, top + group < batch, chunk, signal[chunk]);
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; ++chunk)
#pragma unroll
                for (int k = 0; k < 4; k += 2)
#pragma unroll
                    for (int tile = 0; tile < TILES; ++tile) {
                        const u32 *upper = weights[2 * tile][chunk] + k, *lower = weights[2 * tile + 1][chunk] + k;
                        accumulate(sums[tile], {upper[0], lower[0], upper[1], lower[1]}, {signal[chunk][k], signal[chunk][k + 1]});
                    }
#pragma unroll
            for (int k = 0; k < TILES * 4; ++k) shares[warp][pair + k % 2][k / 2 * 8 + group] = sums[k / 4][k % 4];
            __syncthreads();

            float product[GATES] = {};
#pragma unroll
            for (int k = 0; k < GATES * WARPS; ++k) product[k / WARPS] += shares[k % WARPS][own_row][k / WARPS * UNITS + own_unit];
$formula
            arrive(arrivals);
        }
    }
}
