// Rotary position embeddings.

// For each pair, the whole turns from one position to the next.
struct Turns {
    double of_pair[256];
};

// A thread takes one pair of a position in every head, and a share of the elements that stay.
KERNEL rotate(Buffer x, Buffer y, const Word* positions, const __grid_constant__ Samples samples, Word heads, Word width, Word pairs,
              Float factor, const __grid_constant__ Turns turns) {
    FOR_EACH(job, samples.count * samples.longest * pairs) {
        Word pair = job % pairs, position = job / pairs % samples.longest, sample = job / pairs / samples.longest;
        if (position >= samples.len(sample)) continue;
        Word row = samples.start(sample) + position;
        // Whole turns are taken off in double, since a float angle loses a digit as the position gains one.
        double turned = double(positions ? positions[row] : position) * turns.of_pair[pair];
        float sine, cosine;
        sincospif(float(2.0 * (turned - rint(turned))), &sine, &cosine);
        sine *= factor, cosine *= factor;
        for (Word start = row * heads * width; start < (row + 1) * heads * width; start += width) {
            Word at = start + pair;
            float first = load(x, at), second = load(x, at + pairs);
            store(y, at, first * cosine - second * sine);
            store(y, at + pairs, second * cosine + first * sine);
            for (at += 2 * pairs; at < start + width; at += pairs) store(y, at, load(x, at));
        }
    }
}
