package hoplite;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.URI;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;

/** A {@code hoplite serve} child process. It stops when its stdin closes, so it cannot outlive the JVM. */
record LocalServer(Process process, URI url, String token) implements AutoCloseable {
    private static final System.Logger LOG = System.getLogger("hoplite");
    private static final int STOP_TIMEOUT_S = 30;

    static LocalServer start(List<String> arguments) throws HopliteException {
        String program = System.getenv().getOrDefault("HOPLITE_COMMAND", "hoplite");
        List<String> command = new ArrayList<>(List.of(program, "serve", "--as-child", "--port", "0"));
        command.addAll(arguments);
        ProcessBuilder builder = new ProcessBuilder(command).redirectErrorStream(true);
        builder.environment().put("PYTHONIOENCODING", "utf-8");
        List<String> startupLog = new ArrayList<>();
        try {
            Process process = builder.start();
            BufferedReader output = process.inputReader(UTF_8);
            for (String line; (line = output.readLine()) != null; startupLog.add(line)) {
                if (line.startsWith("{\"url\"")) {
                    Map<?, ?> info = Json.parseObject(line);
                    forwardLog(output);
                    return new LocalServer(process, URI.create((String) info.get("url")), (String) info.get("token"));
                }
            }
        } catch (IOException error) {
            String hint = ". Install hoplite-antivirus with pip, or set HOPLITE_COMMAND to the hoplite executable.";
            throw new HopliteException("Cannot run " + program + hint, 0, error);
        }
        throw new HopliteException("The server did not start. " + String.join("\n", startupLog), 0, null);
    }

    /** Forwards the server's later output, which reports updates, withdrawals and failures, to the logger. */
    private static void forwardLog(BufferedReader output) {
        Thread thread = new Thread(() -> {
            try {
                output.lines().forEach(line -> LOG.log(System.Logger.Level.INFO, line));
            } catch (UncheckedIOException closed) {
                // The server has exited. Callers find out when their next request fails.
            }
        }, "hoplite-log");
        thread.setDaemon(true);
        thread.start();
    }

    @Override
    public void close() throws IOException {
        process.getOutputStream().close();
        try {
            process.waitFor(STOP_TIMEOUT_S, TimeUnit.SECONDS);
        } catch (InterruptedException error) {
            Thread.currentThread().interrupt();
        } finally {
            process.destroyForcibly();
        }
    }
}
