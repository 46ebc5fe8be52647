/* A server with a thread for each client, whose requests meet some trouble, for the seconds of the
 * second argument. It has two more threads with nothing to do. The clients are another process. */
#include "loopback.h"
#include <fcntl.h>
#include <mqueue.h>
#include <pty.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/un.h>

enum { CLIENTS = 4 };
static struct sockaddr_in front;
static void (*handle)(void);
static uint64_t in_hand, wait_ns;

SITE void *keep_asking(void *unused) {
    int link = dial(&front);
    for (char byte = 0; write(link, &byte, 1) == 1 && read(link, &byte, 1) == 1;) {
        sleep_ns(5 * MS);
    }
    return unused;
}

SITE void visitors(void) {
    for (int i = 0; i < CLIENTS; i++) {
        detach(keep_asking, 0);
    }
}

SITE void *converse(void *link) {
    for (char byte; read((intptr_t)link, &byte, 1) == 1;) {
        __atomic_fetch_add(&in_hand, 1, __ATOMIC_RELAXED);
        TIMED(wait_ns, handle());
        __atomic_fetch_sub(&in_hand, 1, __ATOMIC_RELAXED);
        CHECK(write((intptr_t)link, &byte, 1) == 1);
    }
    return NULL;
}

static pthread_mutex_t chores_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_chores = PTHREAD_COND_INITIALIZER;

SITE void *do_chores(void *unused) {
    pthread_mutex_lock(&chores_lock);
    for (;;) {
        pthread_cond_wait(&has_chores, &chores_lock);
    }
    return unused;
}

SITE void serve(void (*handler)(void)) {
    handle = handler;
    int listener = listen_at(&front, CLIENTS);
    apart("visitors", visitors);
    detach(do_chores, 0);
    detach(do_chores, 0);
    for (int i = 0; i < CLIENTS; i++) {
        detach(converse, accept(listener, NULL, NULL));
    }
    sleep_ns(300 * MS);
    ready();
    sleep_ns(deadline() - now_ns());
    report("stuck", in_hand);
    report("wait_ns", wait_ns);
}

/* The audit log is a named pipe, whose reader has gone. */

static char audit_path[64];

SITE void write_audit(void) { CHECK(close(open(audit_path, O_WRONLY)) == 0); }

SITE void audit(void) {
    char directory[] = "/tmp/handlers-XXXXXX";
    CHECK(mkdtemp(directory));
    snprintf(audit_path, sizeof audit_path, "%s/audit.pipe", directory);
    CHECK(mkfifo(audit_path, 0600) == 0);
    serve(write_audit);
    CHECK(unlink(audit_path) == 0 && rmdir(directory) == 0);
}

/* A signal arrives while the log's lock is held, and its handler logs. */

pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;

SITE void log_line(int signal) {
    pthread_mutex_lock(&log_lock);
    raise(signal);
    pthread_mutex_unlock(&log_lock);
}

SITE void on_hangup(int signal) { log_line(signal - SIGHUP); }
SITE void log_visit(void) { log_line(SIGHUP); }

SITE void rotate(void) {
    signal(SIGHUP, on_hangup);
    serve(log_visit);
}

/* The back end has stopped accepting, and its backlog is full. */

static struct sockaddr_in back;

SITE void rest(void) {}
SITE void fetch_price(void) { close(dial(&back)); }

SITE void start_back_end(void) {
    int listener = listen_at(&back, 0);
    report("back", ntohs(back.sin_port));
    apart("prices", rest);
    close(listener);
}

SITE void price(void) {
    start_back_end();
    serve(fetch_price);
}

/* One request asks a back end that never answers. The others wait on a condition for its result. */

static pthread_mutex_t rates_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_rates = PTHREAD_COND_INITIALIZER;
static int is_loading;

SITE void load_rates(void) {
    int link = dial(&back);
    char byte = 0;
    CHECK(write(link, &byte, 1) == 1);
    CHECK(read(link, &byte, 1) <= 0);
}

SITE void look_up_rate(void) {
    pthread_mutex_lock(&rates_lock);
    while (is_loading) {
        pthread_cond_wait(&has_rates, &rates_lock);
    }
    is_loading = 1;
    pthread_mutex_unlock(&rates_lock);
    load_rates();
}

SITE void convert(void) {
    start_back_end();
    serve(look_up_rate);
}

/* Each request maps a buffer, touches it, and gives it back. */

SITE void render_tile(void) {
    size_t size_bytes = 2 << 20;
    char *tile = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(madvise(tile, size_bytes, MADV_NOHUGEPAGE) == 0);
    for (size_t at = 0; at < size_bytes; at += 4096) {
        tile[at] = 1;
    }
    CHECK(munmap(keep(tile), size_bytes) == 0);
}

SITE void render(void) { serve(render_tile); }

/* Each request logs to a terminal, which shows a line every 30 ms. */

static int screen, console;

SITE void *show_lines(void *unused) {
    for (char line[200]; read(screen, line, sizeof line) > 0;) {
        sleep_ns(30 * MS);
    }
    return unused;
}

SITE void terminal(void) { detach(show_lines, 0); }
SITE void print_visit(void) { CHECK(dprintf(console, "%200d", 0) > 0); }

SITE void print(void) {
    CHECK(openpty(&screen, &console, NULL, NULL, NULL) == 0);
    apart("serial-line", terminal);
    close(screen);
    serve(print_visit);
}

/* Each request posts to a message queue, from which another process takes 40 messages a second. */

static mqd_t outbox;

SITE void *deliver(void *unused) {
    for (char byte; mq_receive(outbox, &byte, 1, NULL) == 1;) {
        sleep_ns(25 * MS);
    }
    return unused;
}

SITE void mailer(void) { detach(deliver, 0); }
SITE void post_receipt(void) { CHECK(mq_send(outbox, "", 1, 0) == 0); }

SITE void post(void) {
    char name[32];
    snprintf(name, sizeof name, "/handlers-%d", getpid());
    outbox = mq_open(name, O_CREAT | O_RDWR, 0600, &(struct mq_attr){.mq_maxmsg = 8, .mq_msgsize = 1});
    CHECK(outbox >= 0 && mq_unlink(name) == 0);
    apart("mailer", mailer);
    serve(post_receipt);
}

/* Each request sends a datagram, on a socket that is not connected, to a logger that takes 40 a second. */

static int inbox, outlet;
static struct sockaddr_un logger_at = {.sun_family = AF_UNIX};
static socklen_t logger_length = sizeof logger_at;

SITE void *store_lines(void *unused) {
    for (char byte; recv(inbox, &byte, 1, 0) == 1;) {
        sleep_ns(25 * MS);
    }
    return unused;
}

SITE void logger(void) { detach(store_lines, 0); }
SITE void send_line(void) { CHECK(sendto(outlet, "", 1, 0, (void *)&logger_at, logger_length) == 1); }

SITE void notify(void) {
    inbox = socket(AF_UNIX, SOCK_DGRAM, 0);
    CHECK(bind(inbox, (void *)&logger_at, sizeof logger_at.sun_family) == 0);
    CHECK(getsockname(inbox, (void *)&logger_at, &logger_length) == 0);
    apart("logger", logger);
    close(inbox);
    outlet = socket(AF_UNIX, SOCK_DGRAM, 0);
    /* The queue's length is the host's setting, so the smallest buffer bounds it instead. */
    CHECK(setsockopt(outlet, SOL_SOCKET, SO_SNDBUF, &(int){0}, sizeof(int)) == 0);
    serve(send_line);
}

/* Each request forks a child, which closes a million descriptors one by one. All share one CPU. */

SITE void close_all(void) {
    for (int fd = 3; fd < 1 << 20; fd++) {
        close(fd);
    }
}

SITE void run_hook(void) {
    pid_t child = fork();
    if (child == 0) {
        close_all();
        _exit(0);
    }
    CHECK(waitpid(child, NULL, 0) == child);
}

SITE void hook(void) {
    pin(pthread_self(), 0);
    serve(run_hook);
}

int main(int argc, char **argv) {
    SCENARIO(audit)
    SCENARIO(rotate)
    SCENARIO(price)
    SCENARIO(convert)
    SCENARIO(render)
    SCENARIO(print)
    SCENARIO(post)
    SCENARIO(notify)
    SCENARIO(hook)
    return 2;
}
