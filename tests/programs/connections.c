/* A threaded server whose connections stay as they are, for the seconds of the second argument.
 * Its clients and its back end are other processes. It listens on loopback or, if the third
 * argument is a directory, on the unix socket `front` there, and the back end on `back`. */
#include "apart.h"
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

/* Tests look for it in the capture. */
#define PAYLOAD "card=4929-PAYLOAD-MARKER"

typedef struct {
    int fd;
    union {
        struct sockaddr any;
        struct sockaddr_in tcp;
        struct sockaddr_un local;
    } address;
    socklen_t length;
} Listener;

static const char *directory;
static Listener front, back;
/* The connections that the server accepts with and without a request, and those that it does not. */
static int asking, idle, queued;
static int stuck;
static pthread_barrier_t settled;

SITE Listener listen_as(const char *name) {
    Listener own = {.length = sizeof own.address.local};
    if (directory) {
        own.address.local.sun_family = AF_UNIX;
        snprintf(own.address.local.sun_path, 100, "%s/%s", directory, name);
    } else {
        own.address.tcp.sin_family = AF_INET;
        own.address.tcp.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    }
    own.fd = socket(own.address.any.sa_family, SOCK_STREAM, 0);
    CHECK(bind(own.fd, &own.address.any, own.length) == 0 && listen(own.fd, 128) == 0);
    CHECK(getsockname(own.fd, &own.address.any, &own.length) == 0);
    report(name, directory ? 0 : ntohs(own.address.tcp.sin_port));
    return own;
}

SITE int dial(const Listener *listener) {
    int link = socket(listener->address.any.sa_family, SOCK_STREAM, 0);
    CHECK(connect(link, &listener->address.any, listener->length) == 0);
    return link;
}

HELPER void put(int link) { CHECK(write(link, PAYLOAD, sizeof PAYLOAD) == sizeof PAYLOAD); }

HELPER int get(int link) {
    char text[sizeof PAYLOAD];
    return read(link, text, sizeof text) > 0;
}

/* The back end never answers. It keeps allocating, so that a probe on malloc would be hit. */

SITE void *never_answer(void *link) {
    get((intptr_t)link);
    for (;; sleep_ns(200 * MS)) {
        free(keep(malloc(100)));
    }
    return NULL;
}

SITE void back_end(void) {
    for (int i = 0; i < asking; i++) {
        detach(never_answer, accept(back.fd, NULL, NULL));
    }
}

SITE void *await_answer(void *link) {
    get((intptr_t)link);
    return NULL;
}

SITE void blocking_clients(void) {
    close(front.fd);
    for (int i = 0; i < idle + asking + queued; i++) {
        int link = dial(&front);
        put(link);
        if (i < idle) {
            get(link);
        } else {
            detach(await_answer, link);
        }
    }
}

SITE void *answer_at_once(void *link) {
    while (get((intptr_t)link)) {
        put((intptr_t)link);
    }
    return NULL;
}

SITE void *ask_back_end(void *client) {
    get((intptr_t)client);
    int link = dial(&back);
    put(link);
    pthread_barrier_wait(&settled);
    get(link);
    __atomic_fetch_sub(&stuck, 1, __ATOMIC_RELAXED);
    return NULL;
}

SITE void *send_export(void *client) {
    static char rows[1 << 16];
    get((intptr_t)client);
    pthread_barrier_wait(&settled);
    /* It is more than a client takes. */
    for (int i = 0; i < 1000 && send((intptr_t)client, rows, sizeof rows, MSG_NOSIGNAL) > 0; i++) {
    }
    __atomic_fetch_sub(&stuck, 1, __ATOMIC_RELAXED);
    return NULL;
}

SITE void serve(void *(*handle)(void *)) {
    front = listen_as("front");
    apart("shoppers", blocking_clients);
    stuck = asking;
    pthread_barrier_init(&settled, NULL, asking + 1);
    for (int i = 0; i < idle + asking; i++) {
        detach(i < idle ? answer_at_once : handle, accept(front.fd, NULL, NULL));
    }
    pthread_barrier_wait(&settled);
    /* For a listener, this field is the length of its backlog. */
    struct tcp_info info = {0};
    for (socklen_t length = sizeof info; !directory && (int)info.tcpi_unacked < queued;) {
        CHECK(getsockopt(front.fd, IPPROTO_TCP, TCP_INFO, &info, &length) == 0);
    }
    /* Delayed acknowledgements arrive meanwhile. */
    sleep_ns(300 * MS);
    ready();
    sleep_ns(deadline() - now_ns());
    report("stuck", stuck);
    report("backlog", info.tcpi_unacked);
}

/* Six requests wait for the back end, beside two idle connections. */
SITE void held(void) {
    asking = 6, idle = 2;
    back = listen_as("back");
    apart("stock", back_end);
    close(back.fd);
    serve(ask_back_end);
}

/* The same, with three more in the backlog. */
SITE void held_and_queued(void) {
    queued = 3;
    held();
}

/* Idle connections have used up the server's limit, so it accepts no more. */
SITE void at_limit(void) {
    idle = 8, queued = 30;
    serve(NULL);
}

/* Six clients ask for an export, and stop reading after its first bytes. */
SITE void unread(void) {
    asking = 6;
    serve(send_export);
}

/* Twenty connections come at once to a backlog that takes five, and is then emptied. */
SITE void burst(void) {
    front = listen_as("front");
    CHECK(listen(front.fd, 4) == 0);
    ready();
    uint64_t end = deadline();
    sleep_ns(1500 * MS);
    int links[20];
    for (int i = 0; i < 20; i++) {
        links[i] = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
        connect(links[i], &front.address.any, front.length);
    }
    for (int i = 0; i < 20; i++) {
        close(links[i]);
    }
    for (int i = 0; i < 5; i++) {
        close(accept(front.fd, NULL, NULL));
    }
    sleep_ns(end - now_ns());
}

int main(int argc, char **argv) {
    directory = argc > 3 ? argv[3] : NULL;
    SCENARIO(held)
    SCENARIO(held_and_queued)
    SCENARIO(at_limit)
    SCENARIO(unread)
    SCENARIO(burst)
    return 2;
}
