import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;
import java.util.concurrent.atomic.AtomicLong;

/**
 * Six threads queue for one monitor whose owner dawdles. The truth is the JVM's own count of blocked
 * time. The argument is the number of seconds, and fixture.h describes the protocol.
 */
public class Dates {
    static volatile long sink;

    static synchronized void formatDate() {
        for (long end = System.nanoTime() + 2_000_000; System.nanoTime() < end; ) {
            sink++;
        }
    }

    public static void main(String[] arguments) throws Exception {
        ThreadMXBean statistics = ManagementFactory.getThreadMXBean();
        statistics.setThreadContentionMonitoringEnabled(true);
        // The compiler's work should be over before the recording.
        for (int i = 0; i < 200; i++) {
            formatDate();
        }
        System.out.println("ready");
        System.in.read();

        long end = System.nanoTime() + (long) (Double.parseDouble(arguments[0]) * 1e9);
        AtomicLong blockedMs = new AtomicLong();
        Runnable work = () -> {
            while (System.nanoTime() < end) {
                formatDate();
            }
            @SuppressWarnings("deprecation") // Its successor, threadId, needs Java 19.
            long id = Thread.currentThread().getId();
            blockedMs.addAndGet(statistics.getThreadInfo(id).getBlockedTime());
        };
        Thread[] threads = new Thread[6];
        for (int i = 0; i < threads.length; i++) {
            threads[i] = new Thread(work);
            threads[i].start();
        }
        for (Thread thread : threads) {
            thread.join();
        }
        System.out.println("wait_ns " + blockedMs.get() * 1_000_000);
        System.out.println("done");
        System.in.readAllBytes();
    }
}
