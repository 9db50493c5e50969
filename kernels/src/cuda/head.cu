// What comes between the products of a language model's last layer. A block takes a row.

const Word MASKED = -100;

// A launch's own classes, from `first` on, and what it has from the others and gives to them.
struct Share {
    Word first, own, classes, pitch, goes_back;
    const float* tally;
    float* new_tally;
};

// The logits are those of `rows` labels from `first` on. With a seed, their gradient replaces them. A `sum`
// gets that of all losses so far.
KERNEL BOUNDS(1024, 1) head_losses(Buffer logits, const Word* labels, const float* seed, float* losses, float* sum, unsigned* ticket, Word first, Word rows, Share share, Float cap, Alarm alarm) {
    FOR_BLOCKS(row, rows) {
        Word start = row * share.pitch, end = start + share.own;
        const float* given = share.tally ? share.tally + 4 * (first + row) : nullptr;
        auto note = [&](float loss, Quad tally) {
            losses[first + row] = loss;
            if (share.new_tally) FOR_LANES(lane) share.new_tally[4 * (first + row) + lane] = tally.lanes[lane];
        };
        if (labels[first + row] == MASKED) {
            if (seed) FOR_ROW(at, start, end) store_quad(logits, at, end, Quad{});
            if (threadIdx.x == 0) note(0.0f, Quad{});
            __syncthreads();
            continue;
        }
        Word label = start + label_of(labels, first + row, share.classes, alarm) - share.first;
        float chosen = label >= start && label < end ? capped(load(logits, label), cap) : given ? given[3] : 0.0f;
        float top = given ? given[0] : capped(load(logits, start), cap), total = given && threadIdx.x == 0 ? given[1] + given[2] : 0.0f;
        // One pass: the sum shrinks whenever a higher logit turns up.
        if (!share.goes_back) FOR_ROW(at, start, end) {
            Quad quad = load_quad(logits, at, end);
            if (cap) FOR_LANES(lane) quad.lanes[lane] = capped(quad.lanes[lane], cap);
            if (at + 4 > end) FOR_LANES(lane) if (at + lane >= end) quad.lanes[lane] = NEGATIVE_INFINITY;
            float highest = fmaxf(fmaxf(quad.lanes[0], quad.lanes[1]), fmaxf(quad.lanes[2], quad.lanes[3]));
            if (highest > top) total *= power_of_e(top - highest), top = highest;
            FOR_LANES(lane) total += power_of_e(quad.lanes[lane] - top);
        }
        float own = top;
        top = across_block(top, [](float a, float b) { return fmaxf(a, b); });
        total = block_sum(total * power_of_e(own - top));
        if (threadIdx.x == 0) note(logf(total) + (top - chosen), Quad{{top, total, 0.0f, chosen}});
        if (!seed) continue;
        float upstream = *seed, factor = upstream / total;
        FOR_ROW(at, start, end) {
            Quad quad = load_quad(logits, at, end);
            FOR_LANES(lane) {
                float logit = capped(quad.lanes[lane], cap);
                quad.lanes[lane] = (power_of_e(logit - top) * factor - (at + lane == label ? upstream : 0.0f)) * bend(logit, cap);
            }
            store_quad(logits, at, end, quad);
        }
    }
    if (!sum || !is_last_of(gridDim.x, ticket)) return;
    double total = 0.0;
    FOR_THREADS(row, first + rows) total += losses[row];
    total = block_sum(total);
    if (threadIdx.x == 0) *sum = float(total);
}
