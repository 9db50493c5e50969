// Sums over rows, for the gradients of biases and of norms' weights. Other kernels find them beside their own
// work, and in the same order, so the bits do not depend on what is fused.
//
// A block takes a tile of the columns, with an octet for each thread, and one part, which is a run of the rows.

template <int COUNT> struct Columns {
    // Those that are not wanted are null.
    Buffer targets[COUNT];
    Word rows, width, run, parts, adds;
    // [COUNT, parts, width in whole octets]
    float* partials;
    // [tiles, parts]
    unsigned* tickets;

    __device__ unsigned tiles() const { return gridDim.x / unsigned(parts); }
    __device__ unsigned part() const { return blockIdx.x / tiles(); }
    __device__ Word first_row() const { return part() * run; }
    __device__ Word end_row() const { return first_row() + run < rows ? first_row() + run : rows; }
    __device__ Word column() const { return 8 * (Word(blockIdx.x % tiles()) * blockDim.x + threadIdx.x); }

    __device__ Buffer place(int sum, unsigned slot) const { return {(char*)(partials + (sum * parts + slot) * ((width + 7) / 8 * 8)), F32}; }
    __device__ Octet partial(int sum, unsigned slot) const { return Access<ALL_F32>::load(place(sum, slot), column(), 0); }

    // The parts' totals meet in a tree. Whichever block is the last of eight adds them all in order, and goes on.
    __device__ void finish(Octet (&totals)[COUNT]) const {
        bool is_wanted = false;
        UNROLLED(sum, COUNT) is_wanted |= targets[sum].data != nullptr;
        if (!is_wanted) return;
        Word own = column();
        auto has = [&](int sum) { return targets[sum].data && own < width; };
        for (unsigned slot = part(), stride = 1; stride < parts; stride *= 8) {
            unsigned first = slot / (8 * stride) * (8 * stride), left = (unsigned(parts) - first + stride - 1) / stride;
            unsigned count = left < 8 ? left : 8;
            if (count == 1) continue;
            UNROLLED(sum, COUNT) if (has(sum)) Access<ALL_F32>::store(place(sum, slot), own, 0, totals[sum]);
            if (!is_last_of(count, tickets + blockIdx.x % tiles() * parts + first + stride)) return;
            UNROLLED(sum, COUNT) if (has(sum)) {
                totals[sum] = {};
                _Pragma("unroll 4") for (unsigned at = 0; at < count; at++) totals[sum] = plus(totals[sum], partial(sum, first + at * stride));
            }
            slot = first;
        }
        UNROLLED(sum, COUNT) if (has(sum)) {
            Access<ANY>::store(targets[sum], own, width, adds ? plus(totals[sum], Access<ANY>::load(targets[sum], own, width)) : totals[sum]);
        }
    }
};

KERNEL sum_columns(Buffer x, Form form, Columns<1> sums) {
    Octet totals[1] = {};
    if (sums.column() < sums.width) in_form(form, [&](auto io) {
        _Pragma("unroll 4") for (Word row = sums.first_row(); row < sums.end_row(); row++) {
            totals[0] = plus(totals[0], io.load(x, row * sums.width + sums.column(), (row + 1) * sums.width));
        }
    });
    sums.finish(totals);
}

// For parts whose totals another kernel has left among the partials.
KERNEL sum_parts(Columns<1> sums) {
    Octet totals[1] = {};
    if (sums.column() < sums.width) totals[0] = sums.partial(0, sums.part());
    sums.finish(totals);
}
