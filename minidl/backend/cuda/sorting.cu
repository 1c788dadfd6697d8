// A stable sort of rows, and running sums. Every parameter takes 8 bytes, and no result depends on timing.
typedef long long int64;

// sorting.py has the same three numbers.
constexpr int TILE = 2048;  // Keys that a block sorts in shared memory.
constexpr int MERGED = 8;   // Keys that a thread merges.
constexpr int CHUNK = 32;   // Values that a thread adds up.

__device__ int64 smaller(int64 a, int64 b) { return a < b ? a : b; }
__device__ int64 thread_number() { return (int64)blockIdx.x * blockDim.x + threadIdx.x; }

// Cuts rows of n keys into runs of `width`, a power of two up to TILE, and sorts each with a bitonic network.
// Equal keys are ordered by their place, which makes the sort stable and leaves a short run's padding at its end.
extern "C" __global__ void __launch_bounds__(TILE / 2)
sort_runs(const int64* keys, int64* sorted, int64* order, int64 rows, int64 n, int64 width) {
    __shared__ int64 key[TILE];
    __shared__ int place[TILE];
    const int64 runs = (n + width - 1) / width;
    int64 start[2], column[2];  // Of this thread's two slots: where the row starts, or -1 for padding; and the column.
    for (int half = 0; half < 2; ++half) {
        const int slot = threadIdx.x + half * (TILE / 2);
        const int64 run = ((int64)blockIdx.x * TILE + slot) / width;
        place[slot] = slot & (width - 1);
        column[half] = run % runs * width + place[slot];
        start[half] = run / runs < rows && column[half] < n ? run / runs * n : -1;
        key[slot] = start[half] < 0 ? 0x7fffffffffffffffLL : keys[start[half] + column[half]];
    }
    __syncthreads();
    for (int size = 2; size <= width; size *= 2) {
        for (int reach = size / 2; reach > 0; reach /= 2) {
            const int low = 2 * threadIdx.x - (threadIdx.x & (reach - 1));
            const int high = reach == size / 2 ? low ^ (size - 1) : low + reach;
            const int64 low_key = key[low], high_key = key[high];
            const int low_place = place[low], high_place = place[high];
            if (low_key > high_key || (low_key == high_key && low_place > high_place)) {
                key[low] = high_key, key[high] = low_key;
                place[low] = high_place, place[high] = low_place;
            }
            __syncthreads();
        }
    }
    for (int half = 0; half < 2; ++half) {
        const int slot = threadIdx.x + half * (TILE / 2);
        if (start[half] < 0) continue;
        if (runs > 1) sorted[start[half] + column[half]] = key[slot];
        order[start[half] + column[half]] = (column[half] & -width) + place[slot];
    }
}

// Merges each pair of neighbouring sorted runs of `width`. The left one wins ties. A thread finds by bisection how
// many keys each run gives to the outputs before its own, so it needs nothing from other threads.
extern "C" __global__ void merge_runs(const int64* __restrict__ keys, const int64* __restrict__ order,
                                      int64* __restrict__ new_keys, int64* __restrict__ new_order,
                                      int64 rows, int64 n, int64 width) {
    const int64 threads = (n + MERGED - 1) / MERGED, row = thread_number() / threads;
    if (row >= rows) return;
    const int64 column = thread_number() % threads * MERGED, first = row * n + column;
    const int64 before = column & (2 * width - 1), begin = first - before;
    const int64 middle = smaller(begin + width, (row + 1) * n), end = smaller(middle + width, (row + 1) * n);
    int64 low = before - smaller(before, end - middle), high = smaller(before, middle - begin);
    while (low < high) {
        const int64 taken = (low + high) / 2;
        if (keys[begin + taken] <= keys[middle + before - taken - 1]) low = taken + 1;
        else high = taken;
    }
    int64 left = begin + low, right = middle + before - low;
    for (int64 to = first; to < smaller(first + MERGED, end); ++to) {
        const int64 from = right == end || (left < middle && keys[left] <= keys[right]) ? left++ : right++;
        if (2 * width < n) new_keys[to] = keys[from];
        new_order[to] = order[from];
    }
}

// One level of a scan along the middle axis of (outer, n, inner) values. Each stands for `span` of the `length`
// values of the first level, and belongs to the segment of the last of them.
struct Level {
    const int64* segments;
    int64 outer, n, inner, span, length;

    __device__ int64 segment(int64 row, int64 i) const {
        return segments[row * length + smaller((i + 1) * span, length) - 1];
    }
};

// A thread walks one chunk. Without `sums` it writes the chunk's total to `totals`. With them it starts from the
// total of the chunks before, which the next level has by then made a running sum. `sums` may be `values`.
template <typename Value, typename Sum>
__device__ void scan(const Value* values, Value* sums, Sum* totals, const Level& level) {
    const int64 chunks = (level.n + CHUNK - 1) / CHUNK, number = thread_number();
    if (number >= level.outer * chunks * level.inner) return;
    const int64 first = number / level.inner % chunks * CHUNK, count = smaller(CHUNK, level.n - first);
    const int64 row = number / level.inner / chunks, start = (row * level.n + first) * level.inner + number % level.inner;
    // All loads come first, so that they are in flight together.
    Value held[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) held[i] = i < count ? values[start + i * level.inner] : 0;
    unsigned continues = ~0u;  // A bit for each value that is in the segment of the one before.
    if (level.segments) {
        int64 previous = level.segment(row, first ? first - 1 : 0);
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) {
            const int64 segment = level.segment(row, first + i);
            continues ^= (unsigned)(segment != previous) << i, previous = segment;
        }
    }
    Sum total = sums && first ? totals[number - level.inner] : 0;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
        if (i < count) {
            total = continues >> i & 1 ? total + held[i] : held[i];
            if (sums) sums[start + i * level.inner] = total;
        }
    }
    if (!sums) totals[number] = total;
}

extern "C" __global__ void scan_float32(const float* values, float* sums, double* totals, Level level) {
    scan(values, sums, totals, level);
}

extern "C" __global__ void scan_float64(const double* values, double* sums, double* totals, Level level) {
    scan(values, sums, totals, level);
}

// Unsigned, so that a sum which overflows wraps round.
extern "C" __global__ void scan_int64(const unsigned long long* values, unsigned long long* sums,
                                      unsigned long long* totals, Level level) {
    scan(values, sums, totals, level);
}
