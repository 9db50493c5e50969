// Causal attention on the tensor cores, with the weights never leaving registers. The method is that
// of Dao, "FlashAttention-2" (2023).
//
// A warp owns 16 positions, and the block streams the other side past them through shared memory.
// The gradient takes one pass that owns queries and one that owns keys, so no sum needs an atomic.
// The first finds the softmax's totals again, and leaves notes for the second.
//
// This is a program of its own, compiled for one element TYPE and one WIDTH of heads.

typedef unsigned short Narrow;

struct Fused {
    Buffer x;
    const Narrow *gradient, *result;
    Narrow* y;
    // [heads, 2, noted]: each query's log2 of its total, and its result times that's gradient.
    float* notes;
    Word noted, heads, groups;
    Float scale;
    Dropout dropout;
    Samples samples;
};

// Two matrices of streamed positions, twice, so that one pair loads while the other is used.
template <int LEN> struct alignas(16) Tiles {
    // The padding spreads a column over all the banks.
    Narrow rows[2][2][LEN][WIDTH + 8];
    float notes[2][2][LEN];
};

// One head of a sample.
struct Strip {
    const Narrow* start;
    Word pitch;
};

// In a [16, n] matrix of sums, a thread holds these four of each 8 columns.
__device__ inline int row_at(int element) { return threadIdx.x % 32 / 4 + element / 2 * 8; }
__device__ inline int column_at(int block, int element) { return 8 * block + threadIdx.x % 4 * 2 + element % 2; }

__device__ inline float along_row(float value) {
    value += __shfl_xor_sync(0xffffffffu, value, 1);
    return value + __shfl_xor_sync(0xffffffffu, value, 2);
}

template <int LEN> struct Warp {
    typedef unsigned Owned[WIDTH / 16][4];
    typedef float Scores[LEN / 8][4];
    typedef float Sums[WIDTH / 8][4];

    const Fused& call;
    Tiles<LEN>& tiles;
    // Of the block: its sample with its length, its head or group, and its positions. Then the warp's first.
    int sample, sequence, unit, start, end, first;

    // The blocks with the most work start first: those of the last queries, or of the first keys.
    __device__ Warp(const Fused& call, Tiles<LEN>& tiles, bool owns_keys) : call(call), tiles(tiles) {
        int size = blockDim.x / 2, count = (int(call.samples.longest) + size - 1) / size, units = owns_keys ? call.groups : call.heads;
        sample = blockIdx.x / count / units, unit = blockIdx.x / count % units, sequence = call.samples.len(sample);
        start = size * (owns_keys ? blockIdx.x % count : count - 1 - blockIdx.x % count);
        end = start + size < sequence ? start + size : sequence, first = start + threadIdx.x / 32 * 16;
    }

    // The sample's first row, and its number in the microbatch. No register is to spare for them.
    __device__ Word origin() const { return call.samples.start(sample); }
    __device__ Word number() const { return call.samples.first + sample; }

    __device__ Strip strip(const void* data, Word heads, Word head) const {
        return {(const Narrow*)data + (origin() * heads + head) * WIDTH, heads * WIDTH};
    }

    __device__ Strip packed(const void* data, Word head) const { return strip(data, call.heads + 2 * call.groups, head); }
    __device__ float* notes(int head) const { return call.notes + head * 2 * call.noted + (origin() / 64 + number()) * 64; }

    __device__ void own(Owned& owned, Strip from) const {
        UNROLLED(step, WIDTH / 16) FOR_LANES(part) {
            int row = first + row_at(2 * (part % 2));
            const Narrow* pair = from.start + row * from.pitch + column_at(2 * step + part / 2, 0);
            owned[step][part] = row < sequence ? *(const unsigned*)pair : 0;
        }
    }

    __device__ void write(const Sums& sums, Strip to, float upper, float lower) const {
        UNROLLED(block, WIDTH / 8) UNROLLED(half, 2) {
            int row = first + row_at(2 * half);
            float factor = half ? lower : upper;
            unsigned pair = narrow_pair(TYPE, sums[block][2 * half] * factor, sums[block][2 * half + 1] * factor);
            if (row < sequence) *(unsigned*)(to.start + row * to.pitch + column_at(block, 0)) = pair;
        }
    }

    __device__ void fetch(int stage, Strip one, Strip other, int position) const {
        int column = threadIdx.x % (WIDTH / 8) * 8;
        for (int row = threadIdx.x / (WIDTH / 8); row < LEN; row += blockDim.x / (WIDTH / 8)) {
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
        UNROLLED(block, LEN / 8) FOR_LANES(element) scores[block][element] = 0.0f;
        UNROLLED(step, WIDTH / 16) UNROLLED(pair, LEN / 16) {
            unsigned right[4];
            load_fragments<false>(right, corner + 16 * (pair * (WIDTH + 8) + step));
            UNROLLED(half, 2) multiply_fragments<TYPE == F16>(scores[2 * pair + half], owned[step], right[2 * half], right[2 * half + 1]);
        }
    }

    // sums += scores * tile
    __device__ void collect(Sums& sums, const Scores& scores, int stage, int matrix) const {
        const Narrow* corner = &tiles.rows[stage][matrix][threadIdx.x % 16][threadIdx.x % 32 / 16 * 8];
        UNROLLED(step, LEN / 16) {
            unsigned left[4], right[4];
            FOR_LANES(part) left[part] = narrow_pair(TYPE, scores[2 * step + part / 2][part % 2 * 2], scores[2 * step + part / 2][part % 2 * 2 + 1]);
            UNROLLED(pair, WIDTH / 16) {
                load_fragments<true>(right, corner + 16 * (step * (WIDTH + 8) + pair));
                UNROLLED(half, 2) multiply_fragments<TYPE == F16>(sums[2 * pair + half], left, right[2 * half], right[2 * half + 1]);
            }
        }
    }

    // A bit for each of this thread's scores that dropout keeps. The lanes share the drawing, each
    // taking 16 keys of a query at a time.
    __device__ unsigned kept(bool owns_keys, int head, int position) const {
        unsigned drawn = 0, bits = 0;
        _Pragma("unroll 1") for (int quad = 0; quad < (LEN + 31) / 32 * 4; quad++) {
            int piece = threadIdx.x % 32 + quad / 4 * 32;
            int query = owns_keys ? position + piece : first + piece % 16, key = owns_keys ? first : position + piece / 16 * 16;
            drawn |= call.dropout.kept(number(), query * call.heads + head, key / 4 + quad % 4) << 4 * quad;
        }
        _Pragma("unroll 4") for (int bit = 0; bit < LEN / 2; bit++) {
            int row = row_at(bit % 4), column = column_at(bit / 4, bit % 4);
            int piece = owns_keys ? column : row + column / 16 * 16, key = owns_keys ? row : column % 16;
            bits |= (__shfl_sync(0xffffffffu, drawn, piece % 32) >> (piece / 32 * 16 + key) & 1) << bit;
        }
        return bits;
    }

    __device__ float thinned(float value, unsigned bits, int block, int element) const {
        return bits >> (4 * block + element) & 1 ? value * call.dropout.factor : 0.0f;
    }

    // Turns scores into powers of their distance from each row's highest so far. What was summed
    // against a lower one shrinks to match.
    __device__ void raise(Scores& scores, int position, float (&tops)[2], float (&totals)[2], Sums& sums) const {
        if (position + LEN - 1 > first) UNROLLED(block, LEN / 8) FOR_LANES(element) {
            if (position + column_at(block, element) > first + row_at(element)) scores[block][element] = NEGATIVE_INFINITY;
        }
        float scale = call.scale * LOG2_E;
        UNROLLED(half, 2) {
            float top = NEGATIVE_INFINITY;
            UNROLLED(block, LEN / 8) top = fmaxf(top, fmaxf(scores[block][2 * half], scores[block][2 * half + 1]));
            UNROLLED(power, 2) top = fmaxf(top, __shfl_xor_sync(0xffffffffu, top, 1 << power));
            top = fmaxf(top * scale, tops[half]);
            float shrink = power_of_two(tops[half] - top);
            tops[half] = top, totals[half] *= shrink;
            UNROLLED(side, 2) {
                UNROLLED(block, WIDTH / 8) sums[block][2 * half + side] *= shrink;
                UNROLLED(block, LEN / 8) {
                    float& score = scores[block][2 * half + side];
                    totals[half] += score = power_of_two(fmaf(score, scale, -top));
                }
            }
        }
    }

    // The attended values, or the queries' gradient.
    template <bool IS_GRADIENT> __device__ void for_queries() const {
        if (start >= sequence) return;
        Word group = unit / int(call.heads / call.groups);
        Strip keys = packed(call.x.data, call.heads + group), values = packed(call.x.data, call.heads + call.groups + group);
        fetch(0, keys, values, 0);
        Owned queries, gradient;
        Sums sums = {};
        float tops[2] = {NEGATIVE_INFINITY, NEGATIVE_INFINITY}, totals[2] = {}, means[2] = {};
        if (IS_GRADIENT) {
            Owned result;
            own(gradient, strip(call.gradient, call.heads, unit)), own(result, strip(call.result, call.heads, unit));
            UNROLLED(step, WIDTH / 16) FOR_LANES(part) UNROLLED(side, 2) {
                means[part % 2] += widen(TYPE, gradient[step][part] >> 16 * side) * widen(TYPE, result[step][part] >> 16 * side);
            }
            UNROLLED(half, 2) means[half] = along_row(means[half]);
        }
        own(queries, packed(call.x.data, unit));
        bool drops = call.dropout.drops(number());
        for (int position = 0, stage = 0; position < end; position += LEN, stage ^= 1) {
            await_copies();
            __syncthreads();
            if (position + LEN < end) fetch(stage ^ 1, keys, values, position + LEN);
            if (position > first + 15) continue;
            Scores scores, pulls;
            meet(scores, queries, stage, 0);
            if (IS_GRADIENT) meet(pulls, gradient, stage, 1);
            raise(scores, position, tops, totals, sums);
            if (drops) {
                unsigned bits = kept(false, unit, position);
                Scores& thin = IS_GRADIENT ? pulls : scores;
                UNROLLED(block, LEN / 8) FOR_LANES(element) thin[block][element] = thinned(thin[block][element], bits, block, element);
            }
            if (IS_GRADIENT) UNROLLED(block, LEN / 8) FOR_LANES(element) scores[block][element] *= pulls[block][element] - means[element / 2];
            collect(sums, scores, stage, IS_GRADIENT ? 0 : 1);
        }
        UNROLLED(half, 2) totals[half] = along_row(totals[half]);
        float scale = IS_GRADIENT ? call.scale : 1.0f;
        write(sums, IS_GRADIENT ? packed(call.y, unit) : strip(call.y, call.heads, unit), scale / totals[0], scale / totals[1]);
        if (IS_GRADIENT && threadIdx.x % 4 == 0) UNROLLED(half, 2) {
            float* own = notes(unit) + first + row_at(2 * half);
            own[0] = tops[half] + log2f(totals[half]), own[call.noted] = means[half];
        }
    }

    __device__ void fetch_queries(int stage, int head, int position) const {
        fetch(stage, packed(call.x.data, head), strip(call.gradient, call.heads, head), position);
        int kind = threadIdx.x / (LEN / 4), at = threadIdx.x % (LEN / 4) * 4;
        if (kind < 2) copy_soon(&tiles.notes[stage][kind][at], notes(head) + kind * call.noted + position + at, true);
    }

    // The gradients of the keys and the values, from every head that shares them.
    __device__ void for_keys() const {
        if (start >= sequence) return;
        int sharing = int(call.heads) / int(call.groups), head = unit * sharing, last = head + sharing - 1;
        fetch_queries(0, head, start);
        Owned keys, values;
        own(keys, packed(call.x.data, call.heads + unit)), own(values, packed(call.x.data, call.heads + call.groups + unit));
        Sums of_keys = {}, of_values = {};
        bool drops = call.dropout.drops(number());
        float scale = call.scale * LOG2_E;
        for (int position = start, stage = 0; head <= last; stage ^= 1) {
            bool wraps = position + LEN >= sequence;
            int next_head = head + wraps, next = wraps ? start : position + LEN;
            await_copies();
            __syncthreads();
            if (next_head <= last) fetch_queries(stage ^ 1, next_head, next);
            if (position + LEN > first) {
                unsigned bits = drops ? kept(true, head, position) : 0;
                Scores scores, pulls;
                meet(scores, keys, stage, 0), meet(pulls, values, stage, 1);
                if (position < first + 15) UNROLLED(block, LEN / 8) FOR_LANES(element) {
                    if (position + column_at(block, element) < first + row_at(element)) scores[block][element] = NEGATIVE_INFINITY;
                }
                if (drops) UNROLLED(block, LEN / 8) FOR_LANES(element) pulls[block][element] = thinned(pulls[block][element], bits, block, element);
                UNROLLED(block, LEN / 8) FOR_LANES(element) {
                    int query = column_at(block, element);
                    scores[block][element] = power_of_two(fmaf(scores[block][element], scale, -tiles.notes[stage][0][query]));
                    pulls[block][element] = scores[block][element] * (pulls[block][element] - tiles.notes[stage][1][query]);
                }
                collect(of_keys, pulls, stage, 0);
                if (drops) UNROLLED(block, LEN / 8) FOR_LANES(element) scores[block][element] = thinned(scores[block][element], bits, block, element);
                collect(of_values, scores, stage, 1);
            }
            head = next_head, position = next;
        }
        write(of_keys, packed(call.y, call.heads + unit), call.scale, call.scale);
        write(of_values, packed(call.y, call.heads + call.groups + unit), 1.0f, 1.0f);
    }
};

// Tiles are as long as the registers allow.
KERNEL attend(const __grid_constant__ Fused call) {
    __shared__ Tiles<4096 / WIDTH> tiles;
    Warp(call, tiles, false).for_queries<false>();
}

KERNEL queries_gradient(const __grid_constant__ Fused call) {
    __shared__ Tiles<4096 / WIDTH> tiles;
    Warp(call, tiles, false).for_queries<true>();
}

KERNEL keys_gradient(const __grid_constant__ Fused call) {
    __shared__ Tiles<2048 / WIDTH> tiles;
    Warp(call, tiles, true).for_keys();
}
