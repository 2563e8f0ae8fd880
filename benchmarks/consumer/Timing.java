import hoplite.Hoplite;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;

/** Usage: Timing NAME FILE... Prints the milliseconds to start, to classify one file, and to classify all files. */
public class Timing {
    public static void main(String[] arguments) throws Exception {
        List<Path> files = Arrays.stream(arguments).skip(1).map(Path::of).toList();
        long startNs = System.nanoTime();
        try (var model = Hoplite.start(arguments[0])) {
            System.out.println((System.nanoTime() - startNs) / 1e6);
            System.out.println(measureMedianMs(model, files.subList(0, 1), 2001));
            System.out.println(measureMedianMs(model, files, 21));
        }
    }

    static double measureMedianMs(Hoplite model, List<Path> files, int callCount) throws Exception {
        long[] durationsNs = new long[callCount];
        for (int call = 0; call < callCount; call++) {
            long startNs = System.nanoTime();
            model.predict(files);
            durationsNs[call] = System.nanoTime() - startNs;
        }
        Arrays.sort(durationsNs);
        return durationsNs[callCount / 2] / 1e6;
    }
}
