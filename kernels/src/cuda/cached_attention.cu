// Attention of a few new positions to the keys and values of all so far.

struct Cached {
    const float* x;
    const Word* positions;
    float* cache;
    Word rows, capacity, heads, groups, width;

    __device__ Word position(Word row) const { return positions[row] >= 0 && positions[row] < capacity ? positions[row] : capacity - 1; }
    __device__ const float* own(Word row, Word head) const { return x + (row * (heads + 2 * groups) + head) * width; }
    __device__ float* cached(Word position, Word head) const { return cache + (position * 2 * groups + head) * width; }
};

KERNEL fill_cache(Cached call) {
    Word pitch = 2 * call.groups * call.width;
    FOR_EACH(at, call.rows * pitch) call.cached(call.position(at / pitch), 0)[at % pitch] = call.own(at / pitch, call.heads)[at % pitch];
}

// A block takes one query of one head, and has a row of `weights` to itself.
KERNEL attend_cached(Cached call, Scoring scoring, float* weights, float* y) {
    weights += blockIdx.x * call.capacity;
    FOR_BLOCKS(line, call.rows * call.heads) {
        Word row = line / call.heads, head = line % call.heads, group = head / (call.heads / call.groups);
        Word first = scoring.first_seen(call.position(row)), len = call.position(row) + 1 - first;
        float top = NEGATIVE_INFINITY, total = 0.0f;
        FOR_THREADS(key, len) {
            float product = 0.0f;
            for (Word lane = 0; lane < call.width; lane++) product += call.own(row, head)[lane] * call.cached(first + key, group)[lane];
            top = fmaxf(top, weights[key] = scoring.score(product));
        }
        top = across_block(top, [](float a, float b) { return fmaxf(a, b); });
        FOR_THREADS(key, len) total += weights[key] = expf(weights[key] - top);
        total = block_sum(total);
        __syncthreads();
        FOR_THREADS(lane, call.width) {
            float sum = 0.0f;
            for (Word key = 0; key < len; key++) sum += weights[key] * call.cached(first + key, call.groups + group)[lane];
            y[line * call.width + lane] = sum / total;
        }
        __syncthreads();
    }
}
