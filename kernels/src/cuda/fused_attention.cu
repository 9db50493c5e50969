// Causal attention on the tensor cores, with the weights never leaving registers. The method is that
// of Dao, "FlashAttention-2" (2023).
//
// A warp owns stripes of 16 positions, and the block streams the other side past them through shared memory.
// The gradient takes one pass that owns queries and one that owns keys, so no sum needs an atomic.
// The first finds the softmax's totals again, and leaves notes for the second.
//
// This is a program of its own, compiled for one element TYPE and one WIDTH of heads. `stream/tiling.rs` gives each
// kernel its sizes.

typedef unsigned short Narrow;

const int THREADS = 128;

struct Fused {
    const Narrow *x, *gradient, *result;
    Narrow* y;
    // [heads, 2, noted]: each query's log2 of its total, and its result times that's gradient.
    float* notes;
    // Null, or for each `run` rows of the gradient their sum, as `Columns` wants it.
    float* partials;
    Word noted, run, heads, groups;
    // A cap of 0 is none. There is always a window.
    Float scale, cap;
    Word window;
    Dropout dropout;
    Samples samples;
};

// One head of a sample.
struct Strip {
    const Narrow* start;
    Word pitch;
};

// In a [16, n] matrix of sums, a thread holds these four of each 8 columns.
__device__ inline int row_at(int stripe, int element) { return 16 * stripe + threadIdx.x % 32 / 4 + element / 2 * 8; }
__device__ inline int column_at(int block, int element) { return 8 * block + threadIdx.x % 4 * 2 + element % 2; }

__device__ inline float along_row(float value) {
    value += __shfl_xor_sync(0xffffffffu, value, 1);
    return value + __shfl_xor_sync(0xffffffffu, value, 2);
}

#define FOR_STRIPES UNROLLED(stripe, STRIPES)
#define FOR_SCORES FOR_STRIPES UNROLLED(block, LEN / 8) FOR_LANES(element)
#define AT [stripe][block][element]

// LEN positions are streamed at a time. A block finds one SLICE of its results' columns.
template <bool OWNS_KEYS, int LEN, int STRIPES, int SLICE> struct Warp {
    static const int OWNED = 16 * STRIPES, SIZE = THREADS / 32 * OWNED;
    typedef unsigned Owned[STRIPES][WIDTH / 16][4];
    typedef float Scores[STRIPES][LEN / 8][4];
    typedef float Sums[STRIPES][SLICE / 8][4];
    // For each of a thread's rows.
    typedef float Rows[STRIPES][2];

    // Two matrices of streamed positions, twice, so that one pair loads while the other is used.
    struct alignas(16) Tiles {
        // The padding spreads a column over all the banks.
        union {
            Narrow rows[2][2][LEN][WIDTH + 8];
            // At the end, the block's own.
            Narrow results[SIZE][SLICE + 8];
        };
        float notes[2][2][LEN];
    };

    const Fused& call;
    Tiles& tiles;
    // Of the block: its sample with its length, its head or group, and its positions. Then the warp's first.
    int sample, sequence, unit, start, end, first;

    // The blocks with the most work start first: those of the last queries, or of the first keys.
    __device__ Warp(const Fused& call, Tiles& tiles) : call(call), tiles(tiles) {
        int count = (int(call.samples.longest) + SIZE - 1) / SIZE, units = OWNS_KEYS ? call.groups : call.heads, job = blockIdx.x / (WIDTH / SLICE);
        sample = job / count / units, unit = job / count % units, sequence = call.samples.len(sample);
        start = SIZE * (OWNS_KEYS ? job % count : count - 1 - job % count);
        end = start + SIZE < sequence ? start + SIZE : sequence, first = start + threadIdx.x / 32 * OWNED;
    }

    // The sample's first row, its number in the microbatch, and the slice's first column. No register is to spare for them.
    __device__ Word origin() const { return call.samples.start(sample); }
    __device__ Word number() const { return call.samples.first + sample; }
    __device__ int left() const { return blockIdx.x % (WIDTH / SLICE) * SLICE; }

    __device__ Strip strip(const Narrow* data, Word heads, Word head) const { return {data + (origin() * heads + head) * WIDTH, heads * WIDTH}; }
    __device__ Strip packed(const Narrow* data, Word head) const { return strip(data, call.heads + 2 * call.groups, head); }
    __device__ float* notes(int head) const { return call.notes + head * 2 * call.noted + (origin() / 64 + number()) * 64; }

    __device__ void own(Owned& owned, Strip from) const {
        FOR_STRIPES UNROLLED(step, WIDTH / 16) FOR_LANES(part) {
            int row = first + row_at(stripe, 2 * (part % 2));
            const Narrow* pair = from.start + row * from.pitch + column_at(2 * step + part / 2, 0);
            owned[stripe][step][part] = row < sequence ? *(const unsigned*)pair : 0;
        }
    }

    // The results pass through shared memory, so that they leave in whole sectors.
    template <class Factor> __device__ void write(const Sums& sums, Strip to, Factor factor_of) const {
        __syncthreads();
        FOR_STRIPES UNROLLED(half, 2) {
            Narrow* row = tiles.results[threadIdx.x / 32 * OWNED + row_at(stripe, 2 * half)];
            float factor = factor_of(stripe, half);
            UNROLLED(block, SLICE / 8) {
                const float* pair = &sums[stripe][block][2 * half];
                *(unsigned*)(row + column_at(block, 0)) = narrow_pair(TYPE, pair[0] * factor, pair[1] * factor);
            }
        }
        __syncthreads();
        _Pragma("unroll 1") for (int piece = threadIdx.x; piece < (end - start) * (SLICE / 8); piece += THREADS) {
            int row = piece / (SLICE / 8), column = piece % (SLICE / 8) * 8;
            *(Quad*)(to.start + (start + row) * to.pitch + left() + column) = *(const Quad*)&tiles.results[row][column];
        }
    }

    // One head of the gradient, and any sums of its rows. A thread takes two columns of a run.
    template <class Factor> __device__ void write_gradient(const Sums& sums, Word head, Factor factor_of) const {
        Strip to = packed(call.y, head);
        write(sums, to, factor_of);
        if (!call.partials) return;
        int run = call.run, len = end - start;
        _Pragma("unroll 1") for (int job = threadIdx.x; job / (SLICE / 2) * run < len; job += THREADS) {
            int top = job / (SLICE / 2) * run, column = job % (SLICE / 2) * 2;
            float totals[2] = {};
            for (int row = top; row < top + run && row < len; row++) {
                unsigned pair = *(const unsigned*)&tiles.results[row][column];
                UNROLLED(side, 2) totals[side] += widen(TYPE, pair >> 16 * side);
            }
            float* own = call.partials + (origin() + start + top) / run * to.pitch + head * WIDTH + left() + column;
            UNROLLED(side, 2) own[side] = totals[side];
        }
    }

    __device__ void fetch(int stage, Strip one, Strip other, int position) const {
        _Pragma("unroll 1") for (unsigned piece = threadIdx.x; piece < LEN * WIDTH / 8; piece += THREADS) {
            int row = piece / (WIDTH / 8), column = piece % (WIDTH / 8) * 8;
            bool exists = position + row < sequence;
            int source = exists ? position + row : 0;
            copy_soon(&tiles.rows[stage][0][row][column], one.start + source * one.pitch + column, exists);
            copy_soon(&tiles.rows[stage][1][row][column], other.start + source * other.pitch + column, exists);
        }
    }

    // scores = owned * tile, transposed
    __device__ void meet(Scores& scores, const Owned& owned, int stage, int matrix) const {
        int lane = threadIdx.x % 32;
        const Narrow* corner = &tiles.rows[stage][matrix][lane % 8 + lane / 16 * 8][lane / 8 % 2 * 8];
        FOR_SCORES scores AT = 0.0f;
        UNROLLED(step, WIDTH / 16) UNROLLED(pair, LEN / 16) {
            unsigned right[4];
            load_fragments<false>(right, corner + 16 * (pair * (WIDTH + 8) + step));
            FOR_STRIPES UNROLLED(half, 2) {
                multiply_fragments<TYPE == F16>(scores[stripe][2 * pair + half], owned[stripe][step], right[2 * half], right[2 * half + 1]);
            }
        }
    }

    // sums += scores * tile
    __device__ void collect(Sums& sums, const Scores& scores, int stage, int matrix) const {
        const Narrow* corner = &tiles.rows[stage][matrix][threadIdx.x % 16][left() + threadIdx.x % 32 / 16 * 8];
        UNROLLED(step, LEN / 16) {
            unsigned weights[STRIPES][4], right[4];
            FOR_STRIPES FOR_LANES(part) {
                const float* pair = &scores[stripe][2 * step + part / 2][part % 2 * 2];
                weights[stripe][part] = narrow_pair(TYPE, pair[0], pair[1]);
            }
            UNROLLED(pair, SLICE / 16) {
                load_fragments<true>(right, corner + 16 * (step * (WIDTH + 8) + pair));
                FOR_STRIPES UNROLLED(half, 2) {
                    multiply_fragments<TYPE == F16>(sums[stripe][2 * pair + half], weights[stripe], right[2 * half], right[2 * half + 1]);
                }
            }
        }
    }

    // A bit for each of this thread's scores in a stripe that dropout keeps. The lanes share the drawing, each
    // taking 16 keys of a query at a time.
    __device__ unsigned kept(int head, int position, int stripe) const {
        unsigned drawn = 0, bits = 0;
        _Pragma("unroll 1") for (int quad = 0; quad < (LEN + 31) / 32 * 4; quad++) {
            int piece = threadIdx.x % 32 + quad / 4 * 32, own = first + 16 * stripe;
            int query = OWNS_KEYS ? position + piece : own + piece % 16, key = OWNS_KEYS ? own : position + piece / 16 * 16;
            drawn |= call.dropout.kept(number(), query * call.heads + head, key / 4 + quad % 4) << 4 * quad;
        }
        _Pragma("unroll 4") for (int bit = 0; bit < LEN / 2; bit++) {
            int row = row_at(0, bit % 4), column = column_at(bit / 4, bit % 4);
            int piece = OWNS_KEYS ? column : row + column / 16 * 16, key = OWNS_KEYS ? row : column % 16;
            bits |= (__shfl_sync(0xffffffffu, drawn, piece % 32) >> (piece / 32 * 16 + key) & 1) << bit;
        }
        return bits;
    }

    __device__ void thin(Scores& scores, const unsigned (&bits)[STRIPES]) const {
        FOR_SCORES scores AT = bits[stripe] >> (4 * block + element) & 1 ? scores AT * call.dropout.factor : 0.0f;
    }

    // How far a query is after a key, at the least, in the tile from `position` on. The most is SPREAD more.
    __device__ int nearest(int position) const { return OWNS_KEYS ? position - first - (OWNED - 1) : first - position - (LEN - 1); }
    static const int SPREAD = OWNED + LEN - 2;

    __device__ bool sees(int position) const { return nearest(position) + SPREAD >= 0 && nearest(position) < int(call.window); }

    // Caps the scores, which then await only `steepness`, and hides those out of sight. Pulls take the cap's slope.
    template <bool HAS_PULLS> __device__ void shape(Scores& scores, Scores& pulls, int position) const {
        if (call.cap) {
            float rate = 2.0f * LOG2_E * call.scale * reciprocal(call.cap);
            FOR_SCORES {
                scores AT = fmaf(-2.0f, reciprocal(1.0f + power_of_two(scores AT * rate)), 1.0f);
                if (HAS_PULLS) pulls AT *= fmaf(-scores AT, scores AT, 1.0f);
            }
        }
        if (nearest(position) < 0 || nearest(position) + SPREAD >= int(call.window)) FOR_SCORES {
            int ahead = position + column_at(block, element) - first - row_at(stripe, element);
            if (unsigned(OWNS_KEYS ? ahead : -ahead) >= unsigned(call.window)) scores AT = NEGATIVE_INFINITY;
        }
    }

    __device__ float steepness() const { return LOG2_E * (call.cap ? call.cap : call.scale); }

    // Turns scores into powers of their distance from each row's highest so far. What was summed
    // against a lower one shrinks to match.
    __device__ void raise(Scores& scores, Rows& tops, Rows& totals, Sums& sums) const {
        float scale = steepness();
        FOR_STRIPES UNROLLED(half, 2) {
            float top = NEGATIVE_INFINITY;
            UNROLLED(block, LEN / 8) top = fmaxf(top, fmaxf(scores[stripe][block][2 * half], scores[stripe][block][2 * half + 1]));
            UNROLLED(power, 2) top = fmaxf(top, __shfl_xor_sync(0xffffffffu, top, 1 << power));
            top = fmaxf(top * scale, tops[stripe][half]);
            float shrink = power_of_two(tops[stripe][half] - top);
            tops[stripe][half] = top, totals[stripe][half] *= shrink;
            UNROLLED(side, 2) {
                int element = 2 * half + side;
                UNROLLED(block, SLICE / 8) sums AT *= shrink;
                UNROLLED(block, LEN / 8) totals[stripe][half] += scores AT = power_of_two(fmaf(scores AT, scale, -top));
            }
        }
    }

    // The attended values, or the queries' gradient.
    template <bool IS_GRADIENT> __device__ void for_queries() const {
        if (start >= sequence) return;
        Word group = unit / int(call.heads / call.groups);
        Strip keys = packed(call.x, call.heads + group), values = packed(call.x, call.heads + call.groups + group);
        int position = start < int(call.window) ? 0 : (start + 1 - int(call.window)) / LEN * LEN;
        fetch(0, keys, values, position);
        Owned queries, gradient;
        Sums sums = {};
        Rows tops, totals = {}, means = {};
        // It is finite, since a window may hide all of a row's first tile.
        FOR_STRIPES tops[stripe][0] = tops[stripe][1] = -3.4e38f;
        if (IS_GRADIENT) {
            Owned result;
            own(gradient, strip(call.gradient, call.heads, unit)), own(result, strip(call.result, call.heads, unit));
            FOR_STRIPES UNROLLED(step, WIDTH / 16) FOR_LANES(part) UNROLLED(side, 2) {
                means[stripe][part % 2] += widen(TYPE, gradient[stripe][step][part] >> 16 * side) * widen(TYPE, result[stripe][step][part] >> 16 * side);
            }
            FOR_STRIPES UNROLLED(half, 2) means[stripe][half] = along_row(means[stripe][half]);
        }
        own(queries, packed(call.x, unit));
        bool drops = call.dropout.drops(number());
        for (int stage = 0; position < end; position += LEN, stage ^= 1) {
            await_copies();
            __syncthreads();
            if (position + LEN < end) fetch(stage ^ 1, keys, values, position + LEN);
            if (!sees(position)) continue;
            unsigned bits[STRIPES] = {};
            if (drops) FOR_STRIPES bits[stripe] = kept(unit, position, stripe);
            Scores scores, pulls;
            meet(scores, queries, stage, 0);
            if (IS_GRADIENT) {
                meet(pulls, gradient, stage, 1);
                if (drops) thin(pulls, bits);
                FOR_SCORES pulls AT -= means[stripe][element / 2];
            }
            shape<IS_GRADIENT>(scores, pulls, position);
            raise(scores, tops, totals, sums);
            if (IS_GRADIENT) FOR_SCORES scores AT *= pulls AT;
            if (!IS_GRADIENT && drops) thin(scores, bits);
            collect(sums, scores, stage, IS_GRADIENT ? 0 : 1);
        }
        FOR_STRIPES UNROLLED(half, 2) totals[stripe][half] = along_row(totals[stripe][half]);
        // The notes go on to a multiple of 64, with zeros. They are written first, which frees their registers.
        if (IS_GRADIENT && threadIdx.x % 4 == 0 && left() == 0 && first / 64 * 64 < sequence) FOR_STRIPES UNROLLED(half, 2) {
            int row = first + row_at(stripe, 2 * half);
            float* own = notes(unit) + row;
            own[0] = row < sequence ? tops[stripe][half] + log2f(totals[stripe][half]) : 0.0f, own[call.noted] = means[stripe][half];
        }
        auto factor_of = [&](int stripe, int half) { return (IS_GRADIENT ? call.scale : 1.0f) * reciprocal(totals[stripe][half]); };
        if (IS_GRADIENT) write_gradient(sums, unit, factor_of);
        else write(sums, strip(call.y, call.heads, unit), factor_of);
    }

    __device__ void fetch_queries(int stage, int head, int position) const {
        fetch(stage, packed(call.x, head), strip(call.gradient, call.heads, head), position);
        int kind = threadIdx.x / (LEN / 4), at = threadIdx.x % (LEN / 4) * 4;
        if (kind < 2) copy_soon(&tiles.notes[stage][kind][at], notes(head) + kind * call.noted + position + at, true);
    }

    // The gradients of the keys and the values, from every head that shares them.
    __device__ void for_keys() const {
        if (start >= sequence) return;
        int sharing = int(call.heads) / int(call.groups), head = unit * sharing, last = head + sharing - 1;
        fetch_queries(0, head, start);
        Owned keys, values;
        own(keys, packed(call.x, call.heads + unit)), own(values, packed(call.x, call.heads + call.groups + unit));
        Sums of_keys = {}, of_values = {};
        bool drops = call.dropout.drops(number());
        for (int position = start, stage = 0; head <= last; stage ^= 1) {
            bool wraps = position + LEN >= sequence || position + LEN - end + 1 >= int(call.window);
            int next_head = head + wraps, next = wraps ? start : position + LEN;
            await_copies();
            __syncthreads();
            if (next_head <= last) fetch_queries(stage ^ 1, next_head, next);
            if (sees(position)) {
                unsigned bits[STRIPES] = {};
                if (drops) FOR_STRIPES bits[stripe] = kept(head, position, stripe);
                Scores scores, pulls;
                meet(scores, keys, stage, 0), meet(pulls, values, stage, 1);
                if (drops) thin(pulls, bits);
                FOR_SCORES pulls AT -= tiles.notes[stage][1][column_at(block, element)];
                shape<true>(scores, pulls, position);
                float scale = steepness();
                FOR_SCORES pulls AT *= scores AT = power_of_two(fmaf(scores AT, scale, -tiles.notes[stage][0][column_at(block, element)]));
                collect(of_keys, pulls, stage, 0);
                if (drops) thin(scores, bits);
                collect(of_values, scores, stage, 1);
            }
            head = next_head, position = next;
        }
        write_gradient(of_keys, call.heads + unit, [&](int, int) { return float(call.scale); });
        write_gradient(of_values, call.heads + call.groups + unit, [](int, int) { return 1.0f; });
    }
};

KERNEL BOUNDS(THREADS, ATTEND_BLOCKS) attend(const __grid_constant__ Fused call) {
    __shared__ Warp<false, ATTEND>::Tiles tiles;
    Warp<false, ATTEND>(call, tiles).for_queries<false>();
}

KERNEL BOUNDS(THREADS, QUERIES_BLOCKS) queries_gradient(const __grid_constant__ Fused call) {
    __shared__ Warp<false, QUERIES>::Tiles tiles;
    Warp<false, QUERIES>(call, tiles).for_queries<true>();
}

KERNEL BOUNDS(THREADS, KEYS_BLOCKS) keys_gradient(const __grid_constant__ Fused call) {
    __shared__ Warp<true, KEYS>::Tiles tiles;
    Warp<true, KEYS>(call, tiles).for_keys();
}
