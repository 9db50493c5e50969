// What comes between the products of causal attention. A block takes one query of one head.

// A soft cap of 0 is none.
__device__ inline float capped(float score, float cap) { return cap ? cap * tanhf(score / cap) : score; }

// Its slope where it gives this.
__device__ inline float bend(float result, float cap) { return cap ? 1.0f - result / cap * (result / cap) : 1.0f; }

struct Scoring {
    Float scale, cap;
    Word window;

    __device__ float score(float product) const { return capped(scale * product, cap); }
    __device__ Word first_seen(Word position) const { return window && position >= window ? position + 1 - window : 0; }
};

// Matrices of [heads, queries, pitch], for the queries from position `first` on and the keys from
// `first_key` on, which is a multiple of 4. The rows that `stacked` counts are of every `sharing`th
// head from `head` on.
struct Band {
    Word stacked, queries, first, first_key, pitch, sample, head, sharing, heads;
};

// products -> weights after dropout; and with `pulls`, the weights' gradient, -> the products' gradient.
// Both are zero for the masked keys of the band.
KERNEL attention_weights(Buffer products, Buffer pulls, Buffer weights, Buffer slopes, Band band, Scoring scoring,
                         Dropout dropout) {
    FOR_BLOCKS(row, band.stacked * band.queries) {
        Word start = row * band.pitch, position = band.first + row % band.queries;
        Word line = position * band.heads + band.head + row / band.queries * band.sharing;
        Word from = start + scoring.first_seen(position) - band.first_key, seen = start + position + 1 - band.first_key;
        float top = scoring.score(highest(products, from, seen - from)), total = 0.0f, mean = 0.0f;
        auto scores = [&](Word at) {
            Quad quad = load_quad(products, at, seen);
            FOR_LANES(lane) quad.lanes[lane] = scoring.score(quad.lanes[lane]);
            return quad;
        };
        auto powers = [&](Word at, Quad quad) {
            FOR_LANES(lane) quad.lanes[lane] = at + lane >= from && at + lane < seen ? expf(quad.lanes[lane] - top) : 0.0f;
            return quad;
        };
        auto kept = [&](Word at) { return dropout.factors(band.sample, line, (at - start + band.first_key) / 4); };
        FOR_ROW(at, start, seen) {
            Quad power = powers(at, scores(at));
            FOR_LANES(lane) total += power.lanes[lane];
            if (!pulls.data) continue;
            Quad pull = times(load_quad(pulls, at, seen), kept(at));
            FOR_LANES(lane) mean += power.lanes[lane] * pull.lanes[lane];
        }
        total = block_sum(total), mean = block_sum(mean) / total;
        FOR_ROW(at, start, start + band.first + band.queries - band.first_key) {
            Quad score = scores(at), share = powers(at, score), factors = kept(at);
            FOR_LANES(lane) share.lanes[lane] /= total;
            if (pulls.data) {
                Quad pull = times(load_quad(pulls, at, seen), factors);
                FOR_LANES(lane) pull.lanes[lane] = scoring.scale * bend(score.lanes[lane], scoring.cap) * share.lanes[lane] * (pull.lanes[lane] - mean);
                store_quad(slopes, at, start + band.pitch, pull);
            }
            store_quad(weights, at, start + band.pitch, times(share, factors));
        }
    }
}
