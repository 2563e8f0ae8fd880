package hoplite;

import java.io.IOException;

/** The server did not start, could not be reached, or rejected a request. The message names the cause. */
public final class HopliteException extends IOException {
    private static final long serialVersionUID = 1L;

    private final int status;

    HopliteException(String message, int status, Throwable cause) {
        super(message, cause);
        this.status = status;
    }

    /** {@return the HTTP status of the response, or 0 if there was none} */
    public int status() {
        return status;
    }
}
