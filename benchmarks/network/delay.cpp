// A link's delay for kernels without netem, as a library to preload. The kernel stamps each packet as it arrives, and a
// read from another host returns no sooner than LINK_DELAY_NS after the stamp of its last byte. The reader waits on its
// own core, so no third one is needed. Acknowledgements are not delayed.
#include <alloca.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

namespace {

const long kDelay = std::atol(std::getenv("LINK_DELAY_NS"));
constexpr size_t kStampBytes = CMSG_SPACE(sizeof(timespec));

long nanoseconds(const timespec& time) { return time.tv_sec * 1'000'000'000L + time.tv_nsec; }

bool is_from_another_host(int socket) {
  sockaddr_in6 own{}, peer{};  // large enough for either family
  socklen_t size = sizeof own;
  if (getsockname(socket, reinterpret_cast<sockaddr*>(&own), &size)) return false;
  if (getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size)) return false;
  own.sin6_port = peer.sin6_port = 0;
  return std::memcmp(&own, &peer, sizeof own) != 0;
}

void wait_for_arrival(const cmsghdr* control) {
  timespec stamp, now;
  std::memcpy(&stamp, CMSG_DATA(control), sizeof stamp);
  do clock_gettime(CLOCK_REALTIME, &now);
  while (nanoseconds(now) < nanoseconds(stamp) + kDelay);
}

}  // namespace

extern "C" {

int socket(int family, int type, int protocol) {
  const int made = syscall(SYS_socket, family, type, protocol), on = 1;
  if (made >= 0 && (family == AF_INET || family == AF_INET6) && (type & 0xf) == SOCK_STREAM)
    setsockopt(made, SOL_SOCKET, SO_TIMESTAMPNS, &on, sizeof on);  // accepted sockets inherit it
  return made;
}

ssize_t recvmsg(int socket, msghdr* given, int flags) {
  msghdr own = *given;
  own.msg_controllen += kStampBytes;
  char* control = static_cast<char*>(own.msg_control = alloca(own.msg_controllen));
  const ssize_t count = syscall(SYS_recvmsg, socket, &own, flags);
  if (count < 0) return count;
  if (const cmsghdr* first = CMSG_FIRSTHDR(&own); first && first->cmsg_type == SCM_TIMESTAMPNS) {
    if (is_from_another_host(socket)) wait_for_arrival(first);
    control += kStampBytes, own.msg_controllen -= kStampBytes;  // the caller has no room for it
  }
  given->msg_controllen = std::min(given->msg_controllen, own.msg_controllen);
  std::memcpy(given->msg_control, control, given->msg_controllen);
  given->msg_flags = own.msg_flags, given->msg_namelen = own.msg_namelen;
  return count;
}

ssize_t recv(int socket, void* buffer, size_t size, int flags) {
  iovec piece{buffer, size};
  msghdr message{.msg_iov = &piece, .msg_iovlen = 1};
  return recvmsg(socket, &message, flags);
}

ssize_t __recv_chk(int socket, void* buffer, size_t size, size_t, int flags) {  // what fortified programs call
  return recv(socket, buffer, size, flags);
}

ssize_t readv(int file, const iovec* pieces, int count) {
  msghdr message{.msg_iov = const_cast<iovec*>(pieces), .msg_iovlen = size_t(count)};
  const ssize_t received = recvmsg(file, &message, 0);
  return received < 0 && errno == ENOTSOCK ? syscall(SYS_readv, file, pieces, count) : received;
}

ssize_t read(int file, void* buffer, size_t size) {
  const ssize_t received = size ? recv(file, buffer, size, 0) : 0;
  return !size || (received < 0 && errno == ENOTSOCK) ? syscall(SYS_read, file, buffer, size) : received;
}
}
