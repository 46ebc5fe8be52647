import java.util.ArrayList;
import java.util.List;

/** Fills half of a heap of 128 MB at an even pace. The argument is the number of seconds. */
public final class Warming {
    private Warming() {}

    public static void main(String[] arguments) throws Exception {
        final int steps = 1000;
        long pauseMs = (long) (Double.parseDouble(arguments[0]) * 1000 / steps);
        List<byte[]> cache = new ArrayList<>();
        System.out.println("ready");
        System.in.read();
        while (cache.size() < steps) {
            cache.add(new byte[50_000]);
            Thread.sleep(pauseMs);
        }
        System.out.println("entries " + cache.size());
        System.out.println("done");
        System.in.readAllBytes();
    }
}
