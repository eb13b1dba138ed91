/* Two processes sum their arrays through NCCL's C interface, on host memory.
 *
 *     home=$(python -c 'import allhands; print(allhands.__path__[0])')  # or tools/install's PREFIX
 *     cc all_reduce.c -I"$home/include" -L"$home/lib" -Wl,-rpath,"$home/lib" -lnccl -o all_reduce
 *     ALLHANDS_DEVICE=cpu ./all_reduce
 */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void check(ncclResult_t result) {
    if (result == ncclSuccess) return;
    fprintf(stderr, "%s: %s\n", ncclGetErrorString(result), ncclGetLastError(NULL));
    exit(1);
}

int main(void) {
    int channel[2];
    if (pipe(channel) != 0) return 1;
    pid_t child = fork();
    if (child < 0) return 1;
    int rank = child == 0;

    /* One process makes the id, and hands it to the others by any means. */
    ncclUniqueId id;
    close(channel[rank]);
    if (rank == 0) {
        check(ncclGetUniqueId(&id));
        if (write(channel[1], &id, sizeof id) != sizeof id) return 1;
    } else if (read(channel[0], &id, sizeof id) != sizeof id) {
        return 1;
    }

    ncclComm_t communicator;
    float data[3] = {1.0f + rank, 10.0f + rank, 100.0f + rank};
    check(ncclCommInitRank(&communicator, 2, id, rank));
    check(ncclAllReduce(data, data, 3, ncclFloat, ncclSum, communicator, NULL));
    check(ncclCommDestroy(communicator));
    printf("rank %d has %g %g %g\n", rank, data[0], data[1], data[2]);

    int status = 0;
    return rank == 0 && (waitpid(child, &status, 0) < 0 || status != 0);
}
