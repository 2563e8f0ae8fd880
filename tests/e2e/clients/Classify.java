import hoplite.Hoplite;
import hoplite.HopliteException;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;

/** Usage: Classify NAME start|URL FILE... Prints one prediction per file, or the error. */
public class Classify {
    public static void main(String[] arguments) throws Exception {
        List<Path> files = Arrays.stream(arguments).skip(2).map(Path::of).toList();
        try (var model = arguments[1].equals("start")
                ? Hoplite.start(arguments[0])
                : Hoplite.connect(arguments[0], URI.create(arguments[1]), System.getenv("HOPLITE_TOKEN"))) {
            var predictions = model.predict(files);
            var singleLabels = files.parallelStream().limit(20).map(file -> {
                try {
                    return model.predict(Files.readAllBytes(file)).label();
                } catch (java.io.IOException error) {
                    throw new java.io.UncheckedIOException(error);
                }
            }).toList();
            var batchLabels = predictions.stream().limit(20).map(prediction -> prediction.label()).toList();
            if (!singleLabels.equals(batchLabels) || !model.classes().containsAll(singleLabels)) {
                throw new AssertionError(singleLabels);
            }
            predictions.forEach(prediction -> System.out.println(prediction.label() + "\t"
                    + prediction.confidence().orElse(-1) + "\t" + prediction.suspicious().orElseThrow()));
        } catch (HopliteException error) {
            System.out.println(error.status() + " " + error.getMessage());
        }
        if (!files.isEmpty() && ProcessHandle.current().children().anyMatch(ProcessHandle::isAlive)) {
            throw new AssertionError("The server is still running");
        }
    }
}
