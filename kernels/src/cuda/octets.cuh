// Eight neighbours at a time, which are 16 bytes of a 16-bit type. A kernel that moves whole activations has a body
// for each form of its operands, so that its loop has no branch on a type, an alignment or an end.

struct Octet {
    float lanes[8];
};

// All operands are aligned rows of whole octets of one type, or else they are anything.
enum Form : Word { ALL_F32, ALL_F16, ALL_BF16, ANY };

#define FOR_OCTETS(at, count) \
    for (Word at = 8 * (Word(blockIdx.x) * blockDim.x + threadIdx.x); at < (count); at += 8 * Word(gridDim.x) * blockDim.x)

template <Word VALUE> struct Constant {
    static constexpr Word value = VALUE;
};

// Calls `body` with a value below COUNT as a constant.
template <Word COUNT, class Body> __device__ inline void as_constant(Word value, Body body) {
    if constexpr (COUNT > 1) if (value != COUNT - 1) return as_constant<COUNT - 1>(value, body);
    body(Constant<COUNT - 1>{});
}

template <Word FORM> struct Access {
    struct alignas(16) Narrow {
        unsigned pairs[4];
    };

    __device__ static bool has(Word at, Word end) { return FORM != ANY || at < end; }

    __device__ static Octet widened(Type type, Narrow bits) {
        Octet octet;
        UNROLLED(lane, 8) octet.lanes[lane] = widen(type, bits.pairs[lane / 2] >> lane % 2 * 16);
        return octet;
    }

    __device__ static Narrow narrowed(Type type, Octet octet) {
        Narrow bits;
        UNROLLED(pair, 4) bits.pairs[pair] = narrow_pair(type, octet.lanes[2 * pair], octet.lanes[2 * pair + 1]);
        return bits;
    }

    // As it would be after a store and a load.
    __device__ static Octet rounded(Buffer y, Octet octet) {
        Type type = FORM == ANY ? y.type : Type(FORM);
        return type == F32 ? octet : widened(type, narrowed(type, octet));
    }

    // Lanes from `end` on are zero.
    __device__ static Octet load(Buffer x, Word at, Word end) {
        Octet octet;
        if (FORM == ALL_F16 || FORM == ALL_BF16) octet = widened(Type(FORM), *(const Narrow*)(x.data + 2 * at));
        else UNROLLED(half, 2) {
            Quad quad = FORM == ANY ? load_quad(x, at + 4 * half, end) : ((const Quad*)(x.data + 4 * at))[half];
            FOR_LANES(lane) octet.lanes[4 * half + lane] = quad.lanes[lane];
        }
        return octet;
    }

    __device__ static void store(Buffer y, Word at, Word end, Octet octet) {
        if (FORM == ALL_F16 || FORM == ALL_BF16) *(Narrow*)(y.data + 2 * at) = narrowed(Type(FORM), octet);
        else UNROLLED(half, 2) {
            Quad quad;
            FOR_LANES(lane) quad.lanes[lane] = octet.lanes[4 * half + lane];
            if (FORM == ANY) store_quad(y, at + 4 * half, end, quad);
            else ((Quad*)(y.data + 4 * at))[half] = quad;
        }
    }
};

// Calls `body` with the form's Access.
template <class Body> __device__ inline void in_form(Form form, Body body) {
    as_constant<ANY + 1>(form, [&](auto form) { body(Access<decltype(form)::value>{}); });
}

__device__ inline Octet plus(Octet a, Octet b) {
    UNROLLED(lane, 8) a.lanes[lane] += b.lanes[lane];
    return a;
}

__device__ inline Octet times(Octet a, Octet b) {
    UNROLLED(lane, 8) a.lanes[lane] *= b.lanes[lane];
    return a;
}
