// A libnvrtc.so.13 that compiles for the host with g++, under threads.hpp.

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <regex>
#include <sstream>
#include <string>

enum Status { OK, COMPILATION = 6 };

struct Program {
    std::string source, log, image;
};

static std::string contents(const std::string& path) {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
}

extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, OK; }
int nvrtcDestroyProgram(Program** program) { return delete *program, OK; }
int nvrtcGetProgramLogSize(Program* program, size_t* bytes) { return *bytes = program->log.size() + 1, OK; }
int nvrtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), OK; }
int nvrtcGetCUBINSize(Program* program, size_t* bytes) { return *bytes = program->image.size(), OK; }
int nvrtcGetCUBIN(Program* program, char* image) { return program->image.copy(image, std::string::npos), OK; }

int nvrtcCreateProgram(Program** program, const char* source, const char*, int, const char**, const char**) {
    return *program = new Program{source}, OK;
}

int nvrtcCompileProgram(Program* program, int, const char**) {
    char folder[] = "/tmp/emulated-nvrtc-XXXXXX";
    if (!mkdtemp(folder)) return COMPILATION;
    std::string in = std::string(folder) + "/";
    {
        std::ofstream file(in + "kernels.cpp");
        file << "#include \"" THREADS_HEADER "\"\n" << program->source;
        std::istringstream lines(program->source);
        for (std::string line; std::getline(lines, line);) {
            static const std::regex head(R"(^KERNEL (?:BOUNDS\((\w+), .*?\) )?(\w+)\()");
            if (std::smatch found; std::regex_search(line, found, head)) {
                file << "EXPORT(" << found[2] << ", " << (found[1].matched ? found[1].str() : "1024") << ")\n";
            }
        }
    }
    // A GPU faults on a misaligned vector, so here that traps too. Fortified longjmp refuses fibres.
    std::string command = "cd " + in + " && g++ -std=c++17 -O2 -march=native -ffp-contract=off -fno-strict-aliasing"
        " -U_FORTIFY_SOURCE -fcf-protection=none -fsanitize=alignment,bounds,integer-divide-by-zero"
        " -fsanitize-undefined-trap-on-error -fvisibility=hidden -fPIC -shared kernels.cpp -o kernels.so 2> log";
    int status = system(command.c_str());
    std::string library = contents(in + "kernels.so");
    uint64_t bytes = library.size();
    program->log = contents(in + "log"), program->image = std::string((char*)&bytes, 8) + library;
    for (const char* name : {"kernels.cpp", "kernels.so", "log", ""}) remove((in + name).c_str());
    return status == 0 ? OK : COMPILATION;
}
}
