// A stand-in for libnvidia-ml.so.1: four GPUs in a PCI domain that no sysfs has. GPU0 and GPU1
// share two NVLinks, GPU1 and GPU2 each have four to a hidden NVSwitch, and GPU3 cannot be opened.
#include <stdint.h>
#include <stdio.h>

enum { OK = 0, NOT_SUPPORTED = 3, LOST = 15 };

typedef uintptr_t Gpu;
typedef struct {
    char short_bus_id[16];
    unsigned numbers[5];
    char bus_id[32];
} Pci;

static int give(unsigned *place, unsigned value) {
    *place = value;
    return OK;
}

static int is_direct(Gpu gpu, unsigned link) { return gpu < 2 && link < 2; }
static int is_switched(Gpu gpu, unsigned link) { return gpu > 0 && link >= 4 && link < 8; }

int nvmlInit_v2(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { return give(count, 4); }
int nvmlDeviceGetMaxPcieLinkGeneration(Gpu gpu, unsigned *generation) { return give(generation, 5); }
int nvmlDeviceGetCurrPcieLinkWidth(Gpu gpu, unsigned *width) { return give(width, 16); }
int nvmlDeviceGetTopologyCommonAncestor(Gpu a, Gpu b, unsigned *level) { return give(level, 50); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu *gpu) {
    *gpu = index;
    return index < 3 ? OK : LOST;
}

int nvmlDeviceGetName(Gpu gpu, char *name, unsigned size) {
    snprintf(name, size, "Test <GPU>");
    return OK;
}

int nvmlDeviceGetUUID(Gpu gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%u", (unsigned)gpu);
    return OK;
}

int nvmlDeviceGetPciInfo_v3(Gpu gpu, Pci *pci) {
    snprintf(pci->bus_id, sizeof pci->bus_id, "0000ABCD:%uA:00.0", (unsigned)gpu);
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(Gpu gpu, unsigned *major, unsigned *minor) {
    return give(major, 8) | give(minor, 6);
}

int nvmlDeviceGetCpuAffinity(Gpu gpu, unsigned words, unsigned long *mask) {
    mask[gpu / 2] = 0xf;
    return OK;
}

int nvmlDeviceGetMemoryAffinity(Gpu gpu, unsigned words, unsigned long *mask, unsigned scope) {
    mask[0] = 1ul << (60 + gpu / 2);
    return OK;
}

int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, unsigned *up) {
    return link < 12 ? give(up, is_direct(gpu, link) || is_switched(gpu, link)) : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Gpu gpu, unsigned link, Pci *pci) {
    return is_direct(gpu, link) ? nvmlDeviceGetPciInfo_v3(1 - gpu, pci) : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Gpu gpu, unsigned link, unsigned *type) {
    return give(type, is_direct(gpu, link) ? 0 : 2);
}
