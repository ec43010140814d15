// Enough of CUDA to run eigh.cu on a CPU. The 32 threads of a warp are coroutines, and each runs
// alone from one barrier to the next. A missing barrier makes results depend on their order,
// which a nonzero seed changes at every barrier.

#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static __attribute__((section("shared")))

extern char __start_shared[], __stop_shared[];  // from the linker

static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, threads[32];
static int stopped_at[32];  // the line of a barrier, or 0 once the thread has returned
static unsigned votes, ballot;

static unsigned barrier(int line, bool vote) {
    stopped_at[threadIdx.x] = line;
    votes |= unsigned(vote) << threadIdx.x;
    swapcontext(&threads[threadIdx.x], &scheduler);
    return ballot;
}

#define __syncwarp() barrier(__LINE__, false)
#define __ballot_sync(mask, vote) (barrier(__LINE__, vote) & (mask))

struct CudaJob;
extern "C" void solve(CudaJob);

template <class Argument>
static int run_grid(const Argument* argument, unsigned blocks, unsigned seed) {
    static char stacks[32][1 << 16];
    static const Argument* current;
    current = argument;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        memset(__start_shared, 0xff, __stop_shared - __start_shared);  // NaN until it is written
        for (int i = 0; i < 32; ++i) {
            getcontext(&threads[i]);
            threads[i].uc_stack.ss_sp = stacks[i];
            threads[i].uc_stack.ss_size = sizeof stacks[i];
            threads[i].uc_link = &scheduler;
            makecontext(&threads[i], [] { solve(*current), stopped_at[threadIdx.x] = 0; }, 0);
        }
        do {
            seed *= 1664525;
            for (int i = 0; i < 32; ++i) {
                threadIdx.x = i ^ (seed >> 27);
                swapcontext(&scheduler, &threads[threadIdx.x]);
            }
            ballot = votes, votes = 0;
            for (int line : stopped_at) {
                if (line != stopped_at[0]) return line ? line : stopped_at[0];
            }
        } while (stopped_at[0]);
    }
    return 0;
}

// Return 0, or the line of a barrier that only part of a warp reached.
extern "C" int run(const CudaJob* job, unsigned blocks, unsigned seed) {
    return run_grid(job, blocks, seed);
}
