/* A stand-in for cuSolverMp on host memory, compiled against the real header.
 *
 * It refuses calls out of order, reads descriptors by ScaLAPACK's block-cyclic rules, and rounds as
 * a GPU would. Like a stream, it runs what is queued only when someone waits for it. It says nothing
 * about the real library: the tests marked `gpu` do. */

#include <cusolverMp.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define OK CUSOLVER_STATUS_SUCCESS
#define REQUIRE(condition)                                               \
    if (!(condition)) {                                                  \
        fprintf(stderr, "stand-in: %s needs %s\n", __func__, #condition); \
        violations++;                                                    \
        return CUSOLVER_STATUS_INVALID_VALUE;                            \
    }

/* Never freed, so that a use after destruction is seen. */
struct cusolverMpHandle { int live; };
struct cusolverMpGrid { int live, rank, size, matrices; ncclComm_t comm; };
struct cusolverMpNewtonSchulzDescriptor { int live, normalize, reduce_in_fp32; };
struct cusolverMpMatrixDescriptor {
    int live;
    cusolverMpGrid_t grid;
    cudaDataType type;
    int64_t m, n, local_rows, lld;
};

struct Job {
    struct cusolverMpMatrixDescriptor matrix;
    struct cusolverMpNewtonSchulzDescriptor options;
    void *x, *work, *host_work;
    size_t host_bytes;
    int64_t steps;
    const float* coefficients;
    int* info;
};

/* Read or set by the test. */
int violations, calls, live_handles, live_grids, live_descriptors, created, fail_next;
int follows_caller, next_info;
void* last_workspace;
int (*rank_in)(ncclComm_t), (*size_of)(ncclComm_t); /* -1 once the communicator has ended */
void (*all_reduce)(ncclComm_t, float*, size_t);

static struct Job queue[256];
static int queued;

static void* fresh(size_t bytes, int* count) {
    int* object = calloc(1, bytes);
    *object = 1;
    ++*count, ++created, ++calls;
    return object;
}

cusolverStatus_t cusolverMpCreate(cusolverMpHandle_t* handle, int deviceId, cudaStream_t stream) {
    REQUIRE(live_handles == 0 && deviceId == 0 && stream != NULL);
    *handle = fresh(sizeof **handle, &live_handles);
    return OK;
}

cusolverStatus_t cusolverMpDestroy(cusolverMpHandle_t handle) {
    REQUIRE(handle->live && live_grids == 0 && queued == 0);
    handle->live = 0, live_handles--;
    return OK;
}

cusolverStatus_t cusolverMpGetVersion(cusolverMpHandle_t handle, int* version) {
    REQUIRE(handle->live);
    *version = CUSOLVERMP_VERSION;
    return OK;
}

cusolverStatus_t cusolverMpCreateDeviceGrid(cusolverMpHandle_t handle, cusolverMpGrid_t* grid,
                                            const ncclComm_t comm, int32_t rows, int32_t cols,
                                            const cusolverMpGridMapping_t mapping) {
    REQUIRE(handle->live && cols == 1 && rows == size_of(comm));
    REQUIRE(mapping == CUSOLVERMP_GRID_MAPPING_COL_MAJOR);
    float arrived = 1;
    all_reduce(comm, &arrived, 1);
    REQUIRE(arrived == rows);
    *grid = fresh(sizeof **grid, &live_grids);
    (*grid)->comm = comm, (*grid)->rank = rank_in(comm), (*grid)->size = rows;
    return OK;
}

cusolverStatus_t cusolverMpDestroyGrid(cusolverMpGrid_t grid) {
    REQUIRE(grid->live && grid->matrices == 0 && queued == 0 && rank_in(grid->comm) >= 0);
    grid->live = 0, live_grids--;
    return OK;
}

int64_t cusolverMpNUMROC(int64_t n, int64_t nb, uint32_t iproc, uint32_t first, uint32_t nprocs) {
    int64_t mine = 0;
    for (int64_t i = 0; i < n; i++) mine += (first + i / nb) % nprocs == iproc;
    return mine;
}

cusolverStatus_t cusolverMpCreateMatrixDesc(cusolverMpMatrixDescriptor_t* desc,
                                            cusolverMpGrid_t grid, cudaDataType type, int64_t m,
                                            int64_t n, int64_t mb, int64_t nb, uint32_t rsrc,
                                            uint32_t csrc, int64_t lld) {
    REQUIRE(grid->live && m > 0 && n > 0 && mb > 0 && nb > 0 && rsrc == 0 && csrc == 0);
    int64_t local_rows = cusolverMpNUMROC(m, mb, grid->rank, rsrc, grid->size);
    REQUIRE(lld >= 1 && lld >= local_rows);
    *desc = fresh(sizeof **desc, &live_descriptors);
    **desc = (struct cusolverMpMatrixDescriptor){1, grid, type, m, n, local_rows, lld};
    grid->matrices++;
    return OK;
}

cusolverStatus_t cusolverMpDestroyMatrixDesc(cusolverMpMatrixDescriptor_t desc) {
    REQUIRE(desc->live && desc->grid->live && queued == 0);
    desc->live = 0, desc->grid->matrices--, live_descriptors--;
    return OK;
}

cusolverStatus_t cusolverMpNewtonSchulzDescriptorCreate(cusolverMpNewtonSchulzDescriptor_t* ns) {
    *ns = fresh(sizeof **ns, &live_descriptors);
    (*ns)->normalize = 1;
    return OK;
}

cusolverStatus_t cusolverMpNewtonSchulzDescriptorSetAttribute(
    cusolverMpNewtonSchulzDescriptor_t ns, cusolverMpNewtonSchulzDescriptorAttribute_t attribute,
    const void* value, size_t bytes) {
    REQUIRE(ns->live && value != NULL && bytes == sizeof(int));
    switch (attribute) {
    case CUSOLVERMP_NEWTON_SCHULZ_DESCRIPTOR_ATTRIBUTE_NORMALIZE:
        ns->normalize = *(const int*)value;
        return OK;
    case CUSOLVERMP_NEWTON_SCHULZ_DESCRIPTOR_ATTRIBUTE_REDUCE_VIA_COMPUTE_TYPE:
        ns->reduce_in_fp32 = *(const int*)value;
        return OK;
    }
    REQUIRE(!"a known attribute");
}

cusolverStatus_t cusolverMpNewtonSchulzDescriptorDestroy(cusolverMpNewtonSchulzDescriptor_t ns) {
    REQUIRE(ns->live && queued == 0);
    ns->live = 0, live_descriptors--;
    return OK;
}

/* More on each later rank, so that a caller who does not take the largest is caught. */
static size_t device_bytes(cusolverMpMatrixDescriptor_t a, int rank) {
    return sizeof(float) * (2 * a->n * a->n + a->local_rows * a->n) + 64 * rank;
}

static size_t host_bytes(cusolverMpMatrixDescriptor_t a, int rank) { return 8 * a->n + rank; }

static cusolverStatus_t check(cusolverMpHandle_t handle, cusolverMpNewtonSchulzDescriptor_t ns,
                              int64_t m, int64_t n, void* x, int64_t ix, int64_t jx,
                              cusolverMpMatrixDescriptor_t a, int64_t steps,
                              const void* coefficients, cudaDataType_t compute) {
    calls++;
    REQUIRE(handle->live && ns->live && a->live && a->grid->live && rank_in(a->grid->comm) >= 0);
    REQUIRE(m == a->m && n == a->n && m >= n && ix == 1 && jx == 1 && x != NULL);
    REQUIRE(a->type == CUDA_R_32F || a->type == CUDA_R_16BF);
    REQUIRE(steps > 0 && coefficients != NULL && compute == CUDA_R_32F);
    return OK;
}

cusolverStatus_t cusolverMpNewtonSchulz_bufferSize(
    cusolverMpHandle_t handle, cusolverMpNewtonSchulzDescriptor_t ns, const int64_t m,
    const int64_t n, void* x, const int64_t ix, const int64_t jx,
    const cusolverMpMatrixDescriptor_t a, const int64_t steps, const void* coefficients,
    const cudaDataType_t compute, size_t* on_device, size_t* on_host) {
    REQUIRE(check(handle, ns, m, n, x, ix, jx, a, steps, coefficients, compute) == OK);
    *on_device = device_bytes(a, a->grid->rank), *on_host = host_bytes(a, a->grid->rank);
    return OK;
}

cusolverStatus_t cusolverMpNewtonSchulz(
    cusolverMpHandle_t handle, cusolverMpNewtonSchulzDescriptor_t ns, const int64_t m,
    const int64_t n, void* x, const int64_t ix, const int64_t jx,
    const cusolverMpMatrixDescriptor_t a, const int64_t steps, const void* coefficients,
    const cudaDataType_t compute, void* work, const size_t on_device, void* host_work,
    const size_t on_host, int* info) {
    REQUIRE(check(handle, ns, m, n, x, ix, jx, a, steps, coefficients, compute) == OK);
    REQUIRE(work != NULL && on_device >= device_bytes(a, a->grid->size - 1));
    REQUIRE(host_work != NULL && on_host >= host_bytes(a, a->grid->size - 1));
    REQUIRE(follows_caller && queued < 256);
    if (fail_next) return fail_next = 0, CUSOLVER_STATUS_EXECUTION_FAILED;
    queue[queued++] = (struct Job){*a, *ns, x, work, host_work, on_host, steps, coefficients, info};
    last_workspace = work;
    return OK;
}

/* To the nearest float whose last `dropped` bits are zero. */
static float rounded(float value, int dropped) {
    uint32_t bits, mask = (1u << dropped) - 1;
    memcpy(&bits, &value, 4);
    bits = (bits + (mask >> 1) + ((bits >> dropped) & 1)) & ~mask;
    if (!isnan(value)) memcpy(&value, &bits, 4);
    return value;
}

static float get(const struct Job* job, int64_t i, int64_t j) {
    int64_t at = i + j * job->matrix.lld;
    if (job->matrix.type == CUDA_R_32F) return ((float*)job->x)[at];
    uint32_t bits = (uint32_t)((uint16_t*)job->x)[at] << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static void put(const struct Job* job, int64_t i, int64_t j, float value) {
    int64_t at = i + j * job->matrix.lld;
    float narrow = rounded(value, 16);
    uint32_t bits;
    memcpy(&bits, &narrow, 4);
    if (job->matrix.type == CUDA_R_32F) ((float*)job->x)[at] = value;
    else ((uint16_t*)job->x)[at] = bits >> 16;
}

static void normalize(const struct Job* job) {
    int64_t rows = job->matrix.local_rows, n = job->matrix.n;
    float sum = 0;
    for (int64_t k = 0; k < rows * n; k++) sum += powf(get(job, k % rows, k / rows), 2);
    all_reduce(job->matrix.grid->comm, &sum, 1);
    for (int64_t k = 0; k < rows * n; k++)
        put(job, k % rows, k / rows, get(job, k % rows, k / rows) / sqrtf(sum));
}

/* X <- a X + X (b G + c G^2) with G = X^T X, on operands of bf16 or TF32. */
static void step(const struct Job* job, const float* abc) {
    int64_t rows = job->matrix.local_rows, n = job->matrix.n;
    int dropped = job->matrix.type == CUDA_R_32F ? 13 : 16;
    float *gram = job->work, *factor = gram + n * n, *x = factor + n * n;
    for (int64_t k = 0; k < rows * n; k++) x[k] = rounded(get(job, k % rows, k / rows), dropped);
    for (int64_t k = 0; k < n * n; k++) {
        float sum = 0;
        for (int64_t i = 0; i < rows; i++) sum += x[i + k % n * rows] * x[i + k / n * rows];
        gram[k] = job->options.reduce_in_fp32 ? sum : rounded(sum, dropped);
    }
    all_reduce(job->matrix.grid->comm, gram, n * n);
    for (int64_t k = 0; k < n * n; k++) gram[k] = rounded(gram[k], dropped);
    for (int64_t k = 0; k < n * n; k++) {
        float sum = 0;
        for (int64_t i = 0; i < n; i++) sum += gram[i + k % n * n] * gram[i + k / n * n];
        factor[k] = rounded(abc[1] * gram[k] + abc[2] * sum, dropped);
    }
    for (int64_t k = 0; k < rows * n; k++) {
        float sum = 0;
        for (int64_t j = 0; j < n; j++) sum += x[k % rows + j * rows] * factor[j + k / rows * n];
        put(job, k % rows, k / rows, abc[0] * get(job, k % rows, k / rows) + sum);
    }
}

void run_queue(void) {
    for (const struct Job* job = queue; job < queue + queued; job++) {
        memset(job->host_work, 0xff, job->host_bytes);
        if (job->options.normalize) normalize(job);
        for (int64_t k = 0; k < job->steps; k++) step(job, job->coefficients + 3 * k);
        if (job->info) *job->info = next_info, next_info = 0;
    }
    queued = 0;
}
