// A stand-in for NVIDIA's driver. FAKE_CARDS lists "capability:free bytes" for each card, and FAKE_DRIVER is its version.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int count, capabilities[8];
static size_t free_bytes[8];
static __thread size_t current;

int cuInit(unsigned flags) {
  const char *text = getenv("FAKE_CARDS");
  for (int used; sscanf(text, "%d:%zu%n", &capabilities[count], &free_bytes[count], &used) == 2; text += used) count++;
  return count ? 0 : 100;
}
int cuGetErrorName(int status, const char **name) { return *name = "CUDA_ERROR_NO_DEVICE", 0; }
int cuDriverGetVersion(int *version) { return *version = atoi(getenv("FAKE_DRIVER")), 0; }
int cuDeviceGetCount(int *result) { return *result = count, 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Card %d", device), 0; }
int cuDeviceTotalMem_v2(size_t *total, int device) { return *total = 80000000000, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  if (attribute == 18) return *value = capabilities[device] == 87 || capabilities[device] == 121, 0;  // integrated
  return *value = attribute == 75 ? capabilities[device] / 10 : capabilities[device] % 10, attribute != 75 && attribute != 76;
}
int cuDeviceCanAccessPeer(int *can, int device, int peer) { return *can = device / 2 == peer / 2, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &free_bytes[device], free_bytes[device] ? 0 : 2; }
int cuCtxSetCurrent(void *context) { return current = *(size_t *)context, 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = current, *total = 80000000000, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
