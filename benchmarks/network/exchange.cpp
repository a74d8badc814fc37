// Bare TCP at its fastest: both ends poll, and do nothing with the bytes.
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <vector>

// Both ends send `bytes` and receive as many, `count` times. Returns 0, or -1 if the connection fails.
extern "C" int exchange(int socket, long bytes, int count) {
  std::vector<char> outgoing(bytes), incoming(bytes);
  for (int round = 0; round < count; ++round) {
    for (long sent = 0, received = 0; sent < bytes || received < bytes;) {
      if (sent < bytes) sent += std::max<long>(0, send(socket, &outgoing[sent], bytes - sent, MSG_DONTWAIT));
      if (received == bytes) continue;
      const long got = recv(socket, &incoming[received], bytes - received, MSG_DONTWAIT);
      if (got == 0 || (got < 0 && errno != EAGAIN)) return -1;
      received += std::max<long>(0, got);
    }
  }
  return 0;
}
