// Optimizer updates. One pass over memory clips, decays, updates and clears the gradient.

// Which of the FORMULAS, which `stream/formula.rs` writes, and its numbers.
struct Rule {
    Word kind;
    Float constants[CONSTANTS];
};

struct Scalars {
    float rate, gradient_factor, corrections[2];
};

// One weight. State that the rule lacks, and a 16-bit copy that is not wanted, are null.
struct Member {
    float *weight, *gradient, *state[2];
    Buffer copy;
    Word len, first_block;
    Float l2, decay;
};

// As many as fit in the 4 KiB of a launch's parameters.
struct Bucket {
    Word count;
    Member members[49];
};

__device__ inline Buffer floats(float* data) { return {(char*)data, F32}; }

__device__ inline float direction(Word kind, const Float* constants, const float* corrections, float g, float* state) {
    switch (kind) { FORMULAS }
    return g;
}

// Updates up to four elements from `at`. Their gradient is `shift` elements further on in its own
// tensor, or is zero.
__device__ inline void descend(const Member& member, const Rule& rule, Scalars scalars, Word at, Word end,
                               bool has_gradient, Word shift) {
    Quad gradient = {}, state[2] = {};
    if (has_gradient) {
        gradient = load_quad(floats(member.gradient), at + shift, end + shift);
        store_quad(floats(member.gradient), at + shift, end + shift, Quad{});
    }
    if (scalars.gradient_factor != scalars.gradient_factor) return;
    Quad weight = load_quad(floats(member.weight), at, end);
    if (member.state[0]) state[0] = load_quad(floats(member.state[0]), at, end);
    if (member.state[1]) state[1] = load_quad(floats(member.state[1]), at, end);
    float kept = 1.0f - scalars.rate * member.decay;
    FOR_LANES(lane) {
        float slope = gradient.lanes[lane] * scalars.gradient_factor + member.l2 * weight.lanes[lane];
        float moments[2] = {state[0].lanes[lane], state[1].lanes[lane]};
        float step = direction(rule.kind, rule.constants, scalars.corrections, slope, moments);
        state[0].lanes[lane] = moments[0], state[1].lanes[lane] = moments[1];
        weight.lanes[lane] = weight.lanes[lane] * kept - scalars.rate * step;
    }
    store_quad(floats(member.weight), at, end, weight);
    if (member.state[0]) store_quad(floats(member.state[0]), at, end, state[0]);
    if (member.state[1]) store_quad(floats(member.state[1]), at, end, state[1]);
    if (member.copy.data) store_quad(member.copy, at, end, weight);
}

// Each block takes `stretch` elements of one member.
KERNEL update_bucket(const Scalars* scalars, Rule rule, Word stretch, const __grid_constant__ Bucket bucket) {
    int index = 0;
    while (index + 1 < bucket.count && bucket.members[index + 1].first_block <= blockIdx.x) index++;
    const Member& member = bucket.members[index];
    Word start = (blockIdx.x - member.first_block) * stretch;
    FOR_THREADS(quad, stretch / 4) {
        if (start + 4 * quad < member.len) descend(member, rule, *scalars, start + 4 * quad, member.len, true, 0);
    }
}

// Visits the listed rows of a table, or all of them.
KERNEL update_rows(const Scalars* scalars, Rule rule, Member member, Ids ids, Word width, Word first,
                   Word visits_all) {
    Word quads = (width + 3) / 4, height = member.len / width;
    FOR_EACH(job, (visits_all ? height : ids.count) * quads) {
        Word row = visits_all ? job / quads : ids.values[job / quads] - first;
        Word position = visits_all ? find(ids, first + row) : job / quads;
        if (row < 0 || row >= height) continue;
        descend(member, rule, *scalars, row * width + job % quads * 4, (row + 1) * width, position != NO_ROW,
                (position - row) * width);
    }
}

// A limit of 0 means no clipping.
KERNEL gradient_factor(const float* norms, Word count, const float* loss_scale, double limit, float* y) {
    double squares = 0.0;
    FOR_THREADS(at, count) squares += double(norms[at]) * double(norms[at]);
    double norm = sqrt(block_sum(squares)) / *loss_scale, clipping = limit > 0.0 && norm > limit ? limit / norm : 1.0;
    if (threadIdx.x == 0) *y = norm - norm == 0.0 ? float(clipping / *loss_scale) : __uint_as_float(0x7fc00000);
}
