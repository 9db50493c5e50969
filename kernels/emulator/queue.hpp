// What the emulated cuBLASLt and NCCL need of the emulated driver.

#include <cstdint>
#include <functional>
#include <vector>

struct Stream;

// Memory that some work touches. It must be on this GPU, or with -1 on the stream's own.
struct Range {
    uint64_t address, bytes;
    int gpu = -1;
};

// Returns 0, or says what is wrong and returns a driver's error.
int enqueue(Stream* stream, const char* what, const std::vector<Range>& touched, std::function<void()> work);

// The same for work that waits for other GPUs. It starts as early as it may, on a thread of its own.
int enqueue_blocking(Stream* stream, const char* what, const std::vector<Range>& touched, std::function<void()> work);

// Counts something, for the file that EMULATOR_COUNTS names.
void count(const char* what);
