// Dropout, with the numbers of random.rs.

// With no counters it drops nothing.
struct Dropout {
    const Word* counters;
    Word key, threshold;
    Float factor;

    __device__ bool drops(Word sample) const { return counters && counters[2 * sample] != 0; }

    // A bit for each of four neighbours that is kept, from element 4 * quad of one of a sample's lines.
    __device__ unsigned kept(Word sample, Word line, Word quad) const {
        unsigned draws[4] = {unsigned(quad), unsigned(line), unsigned(counters[2 * sample + 1]), unsigned(counters[2 * sample])};
        unsigned low = unsigned(key), high = unsigned(key >> 32);
        _Pragma("unroll") for (int round = 0; round < 10; round++, low += 0x9e3779b9, high += 0xbb67ae85) {
            unsigned long long first = draws[0] * 0xd2511f53ull, second = draws[2] * 0xcd9e8d57ull;
            draws[0] = unsigned(second >> 32) ^ draws[1] ^ low, draws[1] = unsigned(second);
            draws[2] = unsigned(first >> 32) ^ draws[3] ^ high, draws[3] = unsigned(first);
        }
        unsigned bits = 0;
        FOR_LANES(lane) bits |= unsigned(draws[lane] >= unsigned(threshold)) << lane;
        return bits;
    }

    // What to multiply them by.
    __device__ Quad factors(Word sample, Word line, Word quad) const {
        Quad each = {{1.0f, 1.0f, 1.0f, 1.0f}};
        if (!drops(sample)) return each;
        unsigned bits = kept(sample, line, quad);
        FOR_LANES(lane) each.lanes[lane] = bits >> lane & 1 ? factor.value : 0.0f;
        return each;
    }
};

KERNEL drop_out(Buffer x, Buffer y, const __grid_constant__ Samples samples, Word width, Dropout dropout) {
    Word quads = (samples.longest * width + 3) / 4;
    FOR_EACH(job, samples.count * quads) {
        Word sample = job / quads, at = samples.start(sample) * width + job % quads * 4, end = samples.start(sample + 1) * width;
        if (at >= end) continue;
        Quad quad = load_quad(x, at, end), kept = dropout.factors(samples.first + sample, 0, job % quads);
        FOR_LANES(lane) quad.lanes[lane] *= kept.lanes[lane];
        store_quad(y, at, end, quad);
    }
}
