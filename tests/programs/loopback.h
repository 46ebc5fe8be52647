/* TCP on a free port of the loopback address. */
#pragma once
#include "apart.h"
#include <netinet/in.h>
#include <sys/socket.h>

HELPER int listen_at(struct sockaddr_in *address, int backlog) {
    socklen_t length = sizeof *address;
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(fd, (void *)address, length) == 0 && listen(fd, backlog) == 0);
    CHECK(getsockname(fd, (void *)address, &length) == 0);
    return fd;
}

HELPER int dial(const struct sockaddr_in *address) {
    int link = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(link, (const void *)address, sizeof *address) == 0);
    return link;
}
