// A libcublasLt.so.13 that multiplies on the host, by the rules that NVIDIA documents.
//
// It holds callers to the alignment that they promised, rounds to TF32 when allowed to, and has no
// algorithm for an epilogue on a single row or column, so that the way around that is run too. Likewise
// the first algorithm that it suggests for 15 rows refuses to run. It counts the 16-bit products that
// break the rule under "Tensor Core Usage" in the manual, which a real one runs several times slower.

#include "queue.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>

enum Status { OK, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum Type { F32 = 0, F16 = 2, BF16 = 14 };
enum { COMPUTE_32F = 68, COMPUTE_32F_FAST_TF32 = 77, BIAS = 4 };

#define REQUIRE(holds) \
    if (!(holds)) return fprintf(stderr, "emulator: %s needs %s\n", __func__, #holds), INVALID_VALUE

struct Layout {
    Type type;
    uint64_t rows, columns;
    int64_t pitch, stride = 0;
    int32_t count = 1;

    uint64_t size() const { return type == F32 ? 4 : 2; }
    bool is_aligned(uint64_t start) const { return (start | rows * size() | pitch * size()) % 16 == 0; }
    Range range(uint64_t start) const { return {start, ((count - 1) * stride + (columns - 1) * pitch + rows) * size()}; }
};

struct Operation {
    int compute;
    int32_t transposes[2] = {0, 0};
    uint32_t epilogue = 1;
    uint64_t bias = 0;
};

struct Preference {
    uint64_t workspace = 0;
    uint32_t schemes = 7, alignments[4] = {256, 256, 256, 256};
};

// It fits in the 64 bytes of an algorithm.
struct Algorithm {
    Preference preference;
    bool refuses;
};

struct Suggestion {
    Algorithm algorithm;
    char rest[96 - sizeof(Algorithm)];
};

template <class T> static int set(T& field, const void* value, size_t bytes) {
    REQUIRE(bytes == sizeof field);
    return memcpy(&field, value, bytes), OK;
}

static float load(Type type, uint64_t start, uint64_t at) {
    if (type == BF16) return __builtin_bit_cast(float, uint32_t(((uint16_t*)start)[at]) << 16);
    return type == F16 ? float(((_Float16*)start)[at]) : ((float*)start)[at];
}

static uint32_t rounded(float x, int dropped) {
    uint32_t bits = __builtin_bit_cast(uint32_t, x);
    return (x != x ? 0x7fc00000 : bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static void store(Type type, uint64_t start, uint64_t at, float x) {
    if (type == BF16) ((uint16_t*)start)[at] = rounded(x, 16);
    else if (type == F16) ((_Float16*)start)[at] = x;
    else ((float*)start)[at] = x;
}

// The rows and columns of a factor, after any transposition.
static std::array<uint64_t, 2> shape(const Layout& layout, bool is_transposed) {
    return is_transposed ? std::array{layout.columns, layout.rows} : std::array{layout.rows, layout.columns};
}

static std::vector<float> widened(const Operation& operation, int side, const Layout& layout, uint64_t start, int index) {
    auto [rows, columns] = shape(layout, operation.transposes[side]);
    bool is_tf32 = operation.compute == COMPUTE_32F_FAST_TF32;
    std::vector<float> values;
    for (uint64_t column = 0; column < columns; column++) {
        for (uint64_t row = 0; row < rows; row++) {
            uint64_t at = operation.transposes[side] ? row * layout.pitch + column : column * layout.pitch + row;
            float x = load(layout.type, start, index * layout.stride + at);
            values.push_back(is_tf32 ? __builtin_bit_cast(float, rounded(x, 13) << 13) : x);
        }
    }
    return values;
}

static int check(const Operation& operation, const Layout& a, const Layout& b, const Layout& d) {
    auto left = shape(a, operation.transposes[0]), right = shape(b, operation.transposes[1]);
    REQUIRE(left[0] == d.rows && left[1] == right[0] && right[1] == d.columns);
    REQUIRE(a.count == d.count && b.count == d.count && d.count < 65536);
    REQUIRE(a.type == b.type && (d.type == a.type || d.type == F32));
    REQUIRE(operation.epilogue == 1 || (operation.epilogue == BIAS && operation.bias));
    REQUIRE(operation.compute == COMPUTE_32F || a.type == F32);
    return OK;
}

extern "C" {

size_t cublasLtGetVersion() { return 130000; }
int cublasLtCreate(char** handle) { return *handle = new char, OK; }
int cublasLtDestroy(char* handle) { return delete handle, OK; }
int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, OK; }
int cublasLtMatmulDescDestroy(Operation* operation) { return delete operation, OK; }
int cublasLtMatmulPreferenceCreate(Preference** preference) { return *preference = new Preference, OK; }
int cublasLtMatmulPreferenceDestroy(Preference* preference) { return delete preference, OK; }

int cublasLtMatrixLayoutCreate(Layout** layout, Type type, uint64_t rows, uint64_t columns, int64_t pitch) {
    REQUIRE((type == F32 || type == F16 || type == BF16) && rows > 0 && columns > 0 && pitch >= int64_t(rows));
    return *layout = new Layout{type, rows, columns, pitch}, OK;
}

int cublasLtMatrixLayoutSetAttribute(Layout* layout, int attribute, const void* value, size_t bytes) {
    REQUIRE(attribute == 5 || attribute == 6);
    return attribute == 5 ? set(layout->count, value, bytes) : set(layout->stride, value, bytes);
}

int cublasLtMatmulDescCreate(Operation** operation, int compute, Type scale) {
    REQUIRE((compute == COMPUTE_32F || compute == COMPUTE_32F_FAST_TF32) && scale == F32);
    return *operation = new Operation{compute}, OK;
}

int cublasLtMatmulDescSetAttribute(Operation* operation, int attribute, const void* value, size_t bytes) {
    if (attribute == 7) return set(operation->epilogue, value, bytes);
    if (attribute == 8) return set(operation->bias, value, bytes);
    REQUIRE(attribute == 3 || attribute == 4);
    return set(operation->transposes[attribute - 3], value, bytes);
}

int cublasLtMatmulPreferenceSetAttribute(Preference* preference, int attribute, const void* value, size_t bytes) {
    if (attribute == 1) return set(preference->workspace, value, bytes);
    if (attribute == 3) return set(preference->schemes, value, bytes);
    REQUIRE(attribute >= 5 && attribute <= 8);
    return set(preference->alignments[attribute - 5], value, bytes);
}

int cublasLtMatmulAlgoGetHeuristic(char*, Operation* operation, Layout* a, Layout* b, Layout* c, Layout* d,
                                   Preference* preference, int wanted, Suggestion* results, int* found) {
    count("plans");
    REQUIRE(check(*operation, *a, *b, *d) == OK && c == d && wanted > 0);
    if (operation->epilogue != 1 && (d->rows == 1 || d->columns == 1)) return NOT_SUPPORTED;
    *found = std::min(wanted, 2);
    for (int at = 0; at < *found; at++) results[at].algorithm = {*preference, at == 0 && d->rows == 15};
    return OK;
}

int cublasLtMatmul(char*, Operation* operation, float* alpha, uint64_t a, Layout* a_layout, uint64_t b, Layout* b_layout,
                   float* beta, uint64_t c, Layout* c_layout, uint64_t d, Layout* d_layout, Algorithm* algorithm,
                   uint64_t workspace, size_t workspace_bytes, Stream* stream) {
    const uint32_t* alignments = algorithm->preference.alignments;
    REQUIRE(check(*operation, *a_layout, *b_layout, *d_layout) == OK && c == d && c_layout == d_layout);
    REQUIRE(a % alignments[0] == 0 && b % alignments[1] == 0 && c % alignments[2] == 0 && d % alignments[3] == 0);
    REQUIRE(operation->bias % 16 == 0);
    if (algorithm->refuses) return NOT_SUPPORTED;
    if (a_layout->type != F32 && !(a_layout->is_aligned(a) && b_layout->is_aligned(b) && d_layout->is_aligned(d))) count("unaligned products");
    REQUIRE(workspace % 256 == 0 && workspace_bytes >= algorithm->preference.workspace);
    std::vector<Range> touched = {a_layout->range(a), b_layout->range(b), d_layout->range(d), {workspace, workspace_bytes}};
    if (operation->epilogue & BIAS) touched.push_back({operation->bias, d_layout->rows * d_layout->size()});

    auto work = [=, how = *operation, lefts = *a_layout, rights = *b_layout, y = *d_layout, alpha = *alpha, beta = *beta] {
        uint64_t depth = shape(lefts, how.transposes[0])[1];
        for (int index = 0; index < y.count; index++) {
            auto left = widened(how, 0, lefts, a, index), right = widened(how, 1, rights, b, index);
            for (uint64_t column = 0; column < y.columns; column++) {
                std::vector<float> sums(y.rows);
                for (uint64_t k = 0; k < depth; k++) {
                    float factor = right[column * depth + k];
                    for (uint64_t row = 0; row < y.rows; row++) sums[row] += left[k * y.rows + row] * factor;
                }
                for (uint64_t row = 0; row < y.rows; row++) {
                    uint64_t at = index * y.stride + column * y.pitch + row;
                    float x = alpha * sums[row] + (beta == 0 ? 0 : beta * load(y.type, c, at));
                    if (how.epilogue & BIAS) x += load(y.type, how.bias, row);
                    store(y.type, d, at, x);
                }
            }
        }
    };
    return enqueue(stream, "products", touched, work) ? EXECUTION_FAILED : OK;
}
}
