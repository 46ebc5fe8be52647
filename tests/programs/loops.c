/* An event loop that meets some trouble, for the seconds of the second argument. Its clients are
 * another process. */
#include "loopback.h"
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

enum { CLIENTS = 4, RECORD_BYTES = 512 };
static struct sockaddr_in front;
static int events, clients[CLIENTS];

SITE void watch(int operation, int fd, uint32_t wanted) {
    CHECK(epoll_ctl(events, operation, fd, &(struct epoll_event){wanted, {.fd = fd}}) == 0);
}

SITE void open_shop(void (*visitors)(void)) {
    int listener = listen_at(&front, CLIENTS);
    apart("visitors", visitors);
    events = epoll_create1(0);
    watch(EPOLL_CTL_ADD, listener, EPOLLIN);
    for (int i = 0; i < CLIENTS; i++) {
        watch(EPOLL_CTL_ADD, clients[i] = accept(listener, NULL, NULL), EPOLLIN);
    }
}

SITE void turn_until(uint64_t end, void (*on_event)(int)) {
    for (struct epoll_event event; now_ns() < end;) {
        if (epoll_wait(events, &event, 1, 100) == 1) {
            on_event(event.data.fd);
        }
    }
}

/* Records go on to a pipe that nobody reads. While it is full, the loop stops reading them. */

static int sink[2];

SITE void *keep_sending(void *unused) {
    static char record[RECORD_BYTES];
    for (int link = dial(&front); send(link, record, sizeof record, MSG_NOSIGNAL) > 0;) {
        sleep_ns(2 * MS);
    }
    return unused;
}

SITE void senders(void) {
    for (int i = 0; i < CLIENTS; i++) {
        detach(keep_sending, 0);
    }
}

SITE void hold_pipe(void) { close(sink[1]); }

SITE void pass_on(int client) {
    char record[RECORD_BYTES];
    if (write(sink[1], record, read(client, record, sizeof record)) < 0) {
        watch(EPOLL_CTL_ADD, sink[1], EPOLLOUT);
        for (int i = 0; i < CLIENTS; i++) {
            watch(EPOLL_CTL_MOD, clients[i], 0);
        }
    }
}

SITE void forward(void) {
    CHECK(pipe2(sink, O_NONBLOCK) == 0);
    apart("indexer", hold_pipe);
    close(sink[0]);
    open_shop(senders);
    turn_until(now_ns() + 500 * MS, pass_on);
    ready();
    turn_until(deadline(), pass_on);
    int unread_bytes;
    CHECK(ioctl(clients[0], FIONREAD, &unread_bytes) == 0);
    report("unread_bytes", unread_bytes);
}

int main(int argc, char **argv) {
    SCENARIO(forward)
    return 2;
}
