// A matrix product on Hopper's tensor cores, and its epilogue. product.py fills in what follows each dollar sign.
//
// A block stays on its processor. One thread fetches the factors into a ring of stages. Each of the CONSUMERS, a group
// of four warps, takes a tile of the result in turn: while one multiplies, the others run their epilogues.
typedef $element Element;
constexpr int M = $m, N = $n, K = $k, ROWS = $rows, COLUMNS = $columns, CONSUMERS = $consumers, STAGES = $stages;
constexpr int BLOCKS = $blocks, PARTS = $parts, STAGED_BYTES = $staged_bytes;
constexpr bool B_BY_ROWS = $b_by_rows, BIASED = $biased;
constexpr bool B_STAYS = $b_stays;  // Whether a block keeps to its columns, and fetches them only once.

constexpr int ACROSS = (N + COLUMNS - 1) / COLUMNS, TILES = (M + ROWS - 1) / ROWS * ACROSS, STEPS = (K + 63) / 64;
constexpr int A_BYTES = ROWS * 128, B_BYTES = B_BY_ROWS ? (COLUMNS + 63) / 64 * 8192 : COLUMNS * 128;
constexpr int B_START = STAGES * A_BYTES, B_END = B_START + (B_STAYS ? STEPS : STAGES) * B_BYTES;
// In the epilogue a thread keeps to one vector of 8 columns, and takes every LINES-th row.
constexpr int VECTORS = COLUMNS / 8, LINES = 128 / VECTORS;

struct alignas(64) TensorMap { u64 opaque[16]; };
typedef Words<$words> Arguments;

INLINE void wait(u32 barrier, u32 phase) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(barrier), "r"(phase) : "memory");
}
INLINE void arrive_as_warp(u32 barrier) {
    if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
INLINE void meet_in_group() { asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory"); }

// Copies a box of a matrix to shared memory, with zeros past the matrix's edges.
INLINE void fetch(u32 target, const TensorMap& map, u32 barrier, int fast, int slow) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(target), "l"(&map), "r"(barrier), "r"(fast), "r"(slow) : "memory");
}
INLINE void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(p))); }

// Lines of 128 bytes, swizzled in groups of 8. Where they run across the depth, the next 64 columns are a box further.
INLINE u64 describe(u32 address) { return (address & 0x3ffff) >> 4 | 512ull << 16 | 64ull << 32 | 1ull << 62; }

// sums (64 x COLUMNS) += a (64 x 16) @ b. It only starts the work.
INLINE void multiply(float (&sums)[COLUMNS / 2], u64 a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.$instruction, 1, 1, 1, 0, $b_by_rows;" : $sums : "l"(a), "l"(b));
}

// The compiler knows nothing of when the tensor cores use the sums. This keeps it from moving other uses past here.
template <int PARTS, int COUNT> INLINE void pin(float (&sums)[PARTS][COUNT]) {
#pragma unroll
    for (int k = 0; k < PARTS * COUNT; ++k) asm volatile("" : "+f"(sums[k / COUNT][k % COUNT])::"memory");
}

// Where a vector of the rounded tile is kept, so that neither rows nor columns meet in one bank.
INLINE int place(int row, int vector) {
    return 8 * (VECTORS % 8 ? row * (VECTORS | 1) + vector : row * VECTORS + (vector ^ row % 8));
}

// Merges the threads' states of each column, and saves them for the closing kernel.
template <class R> INLINE void save(R (&state)[8], void* memory, char* scratch, int worker) {
    const int thread = threadIdx.x % 128, left = worker % ACROSS * COLUMNS;
    meet_in_group();
#pragma unroll
    for (int k = 0; k < 8; ++k) state[k].settle(), ((R*)memory)[thread * 8 + k] = state[k];
    meet_in_group();
    for (int column = thread; column < COLUMNS && left + column < N; column += 128) {
        R total;
        for (int line = 0; line < LINES; ++line) total.merge(((R*)memory)[line * COLUMNS + column]);
        ((R*)scratch)[(left + column) * PARTS + worker / ACROSS] = total;
    }
}

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1) $entry(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ Arguments words) {
    extern __shared__ char unaligned[];
    __shared__ u64 barriers[2 * STAGES + CONSUMERS];
    const u32 start = __cvta_generic_to_shared(unaligned), ring = (start + 1023) & ~1023u;
    const u32 full = __cvta_generic_to_shared(barriers), empty = full + 8 * STAGES, turns = empty + 8 * STAGES;
    if (threadIdx.x < 2 * STAGES + CONSUMERS) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full + 8 * threadIdx.x), "r"(threadIdx.x < STAGES ? 1 : 4));
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    if (threadIdx.x == 32) asm volatile("prefetch.tensormap [%0]; prefetch.tensormap [%1];" ::"l"(&a), "l"(&b));
    __syncthreads();
    take_turn();

    // Through a shuffle, so that the compiler knows that a warp agrees on it.
    const int group = __shfl_sync(0xffffffffu, threadIdx.x / 128, 0), thread = threadIdx.x % 128;
    if (group == CONSUMERS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
        if (thread) return;
        u32 stage = 0, phase = 1;
        for (int tile = blockIdx.x; tile < TILES; tile += BLOCKS) {
            const int top = tile / ACROSS * ROWS, left = tile % ACROSS * COLUMNS;
#pragma unroll 1
            for (int depth = 0; depth < K; depth += 64) {
                const u32 target = ring + B_START + (B_STAYS ? depth / 64 : stage) * B_BYTES, barrier = full + 8 * stage;
                const bool both = !B_STAYS || tile < BLOCKS;
                wait(empty + 8 * stage, phase);
                asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(A_BYTES + both * B_BYTES) : "memory");
                fetch(ring + stage * A_BYTES, a, barrier, depth, top);
                if (both && !B_BY_ROWS) fetch(target, b, barrier, depth, left);
                if (both && B_BY_ROWS)
                    for (int box = 0; box < COLUMNS; box += 64) fetch(target + box * 128, b, barrier, left + box, depth);
                if (++stage == STAGES) stage = 0, phase ^= 1;
            }
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 $registers;");
        const u32 staging = ring + B_END + group * STAGED_BYTES;
        Element* const staged = (Element*)(unaligned + (staging - start));
        const int worker = blockIdx.x + group * BLOCKS, vector = thread % VECTORS, first_line = thread / VECTORS;
$pointers
$starts
        for (int tile = worker, round = 0; tile < TILES; tile += CONSUMERS * BLOCKS, ++round) {
            const int top = tile / ACROSS * ROWS, left = tile % ACROSS * COLUMNS, lines = min(ROWS, M - top);
$prefetches
            float sums[ROWS / 64][COLUMNS / 2];
#pragma unroll
            for (int k = 0; k < COLUMNS / 2; k += 2) {
                const int column = min(left + k / 4 * 8, N - 8) + thread % 4 * 2;
                const u32 bias = BIASED ? *(const u32*)(pointer<Element>(words.word[1]) + column) : 0;
#pragma unroll
                for (int part = 0; part < ROWS / 64; ++part)
                    sums[part][k] = lower(Element(), bias), sums[part][k + 1] = upper(Element(), bias);
            }
            pin(sums);

            // A barrier tells only neighbouring phases apart, so none may wait for its stages before its turn.
            if (group || round) wait(turns + 8 * group, (round - !group) & 1);
            const u32 count = (round * CONSUMERS + group) * STEPS;
            u32 stage = count % STAGES, phase = count / STAGES & 1, previous = 0;
#pragma unroll 1
            for (int step = 0; step < STEPS; ++step) {
                const u64 first = describe(ring + stage * A_BYTES);
                const u64 second = describe(ring + B_START + (B_STAYS ? step : stage) * B_BYTES);
                wait(full + 8 * stage, phase);
                asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
                for (int k = 0; k < (K < 64 ? (K + 15) / 16 : 4); ++k)
#pragma unroll
                    for (int part = 0; part < ROWS / 64; ++part)
                        multiply(sums[part], first + part * 512 + k * 2, second + k * (B_BY_ROWS ? 128 : 2));
                asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
                if (step == STEPS - 1) arrive_as_warp(turns + 8 * ((group + 1) % CONSUMERS));
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (step) arrive_as_warp(empty + 8 * previous);
                previous = stage;
                if (++stage == STAGES) stage = 0, phase ^= 1;
            }
            asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
            arrive_as_warp(empty + 8 * previous);
            pin(sums);

            // The tile passes through shared memory, which makes the epilogue an ordinary map with 16-byte accesses.
            meet_in_group();
            // The shuffle keeps the addresses from being worked out ahead of the products, which need the registers.
            const int row = __shfl_sync(0xffffffffu, thread / 32 * 16 + thread % 16, thread % 32);
#pragma unroll
            for (int part = 0; part < ROWS / 64; ++part)
#pragma unroll
                for (int k = 0; k < VECTORS; ++k) {
                    const float* own = sums[part] + 4 * k;
                    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};"
                                 ::"r"(staging + 2 * place(row, k) + part * 2 * place(64, 0)),
                                 "r"(pair(Element(), own[0], own[1])), "r"(pair(Element(), own[2], own[3])) : "memory");
                }
            meet_in_group();
            if (first_line < LINES && left + vector * 8 < N) {
                const Element* const p$tile_slot = staged;
$epilogue
            }
        }
$saves
    }
}
