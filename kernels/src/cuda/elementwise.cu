// Functions of one or two elements, the latter with broadcasting.

enum Activation : Word { IDENTITY, RELU, TANH, SIGMOID, ACTIVATIONS };

__device__ inline float activated(Activation activation, float x) {
    switch (activation) {
    case RELU: return x < 0.0f ? 0.0f : x;
    case TANH: return tanhf(x);
    case SIGMOID: return 1.0f / (1.0f + expf(-x));
    default: return x;
    }
}

// The slope of an activation whose result is `y`, times `upstream`.
__device__ inline float activation_gradient(Activation activation, float y, float upstream) {
    switch (activation) {
    case RELU: return y > 0.0f ? upstream : 0.0f;
    case TANH: return upstream * (1.0f - y * y);
    case SIGMOID: return upstream * (y * (1.0f - y));
    default: return upstream;
    }
}

enum Binary : Word {
    ADD,
    SUBTRACT,
    MULTIPLY,
    SQUARED_ERROR,
    BINARY_CROSS_ENTROPY,
    BINARY_CROSS_ENTROPY_SLOPE,
    BINARY_CROSS_ENTROPY_TARGET_SLOPE,
    // And one more for each activation.
    ACTIVATION_GRADIENTS,
    BINARIES = ACTIVATION_GRADIENTS + ACTIVATIONS - RELU,
};

// Unlike fmaxf, the comparison keeps the NaN of a probability outside 0..1.
__device__ inline float floored(float logarithm) { return logarithm < -100.0f ? -100.0f : logarithm; }

__device__ inline float combined(Binary op, float a, float b) {
    switch (op) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case SQUARED_ERROR: return (a - b) * (a - b);
    case BINARY_CROSS_ENTROPY: return -b * floored(logf(a)) - (1.0f - b) * floored(log1pf(-a));
    case BINARY_CROSS_ENTROPY_SLOPE: return (a - b) / fmaxf(a * (1.0f - a), 1e-12f);
    case BINARY_CROSS_ENTROPY_TARGET_SLOPE: return floored(log1pf(-a)) - floored(logf(a));
    default: return activation_gradient(Activation(RELU + op - ACTIVATION_GRADIENTS), a, b);
    }
}

// The output may be the input. A bias, if there is one, repeats every `columns` elements.
KERNEL activate(Buffer x, Buffer y, Form form, Buffer bias, Word len, Word columns, Activation activation) {
    in_form(form, [&](auto io) {
        FOR_OCTETS(at, len) {
            Octet octet = io.load(x, at, len);
            if (bias.data) UNROLLED(lane, 8) octet.lanes[lane] += load(bias, (at + lane) % columns);
            as_constant<ACTIVATIONS>(activation, [&](auto activation) {
                UNROLLED(lane, 8) octet.lanes[lane] = activated(Activation(activation.value), octet.lanes[lane]);
            });
            io.store(y, at, len, octet);
        }
    });
}

KERNEL scale(Buffer x, Buffer y, Form form, Word len, Float factor) {
    in_form(form, [&](auto io) {
        FOR_OCTETS(at, len) {
            Octet octet = io.load(x, at, len);
            UNROLLED(lane, 8) octet.lanes[lane] *= factor;
            io.store(y, at, len, octet);
        }
    });
}

// For operands of the result's shape. The output may be one of them.
KERNEL binary(Buffer left, Buffer right, Buffer y, Form form, Word len, Binary op) {
    in_form(form, [&](auto io) {
        FOR_OCTETS(at, len) {
            Octet a = io.load(left, at, len), b = io.load(right, at, len);
            as_constant<BINARIES>(op, [&](auto op) {
                UNROLLED(lane, 8) a.lanes[lane] = combined(Binary(op.value), a.lanes[lane], b.lanes[lane]);
            });
            io.store(y, at, len, a);
        }
    });
}

KERNEL binary_broadcast(Buffer left, Buffer right, Buffer y, Word len, Binary op, Walk walk) {
    FOR_EACH(at, len) {
        Offsets offsets = locate(walk, at);
        store(y, at, combined(op, load(left, offsets.first), load(right, offsets.second)));
    }
}
