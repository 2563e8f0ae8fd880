\name{hoplite_start}
\alias{hoplite_start}
\alias{hoplite_connect}
\alias{close.hoplite}
\title{Open a Hoplite}
\description{
\code{hoplite_start} starts a private server, which pulls the hoplite if it is not installed and keeps it up to
date. It needs a POSIX shell, and runs \command{hoplite} from the \env{PATH}, or \env{HOPLITE_COMMAND}. The server
stops on \code{close}, when the object is collected, or when R ends. Its log of updates and withdrawals is shown as
messages.

\code{hoplite_connect} connects to a running server.
}
\usage{
hoplite_start(name, options = character())

hoplite_connect(name, url = "http://127.0.0.1:8000", token = Sys.getenv("HOPLITE_TOKEN"))

\method{close}{hoplite}(con, ...)
}
\arguments{
\item{name}{The name of the hoplite.}
\item{options}{Extra arguments for \command{hoplite serve}, such as \code{c("--check-every", "never")}.}
\item{url}{The URL of the server.}
\item{token}{The server's bearer token, if it has one.}
\item{con}{A hoplite.}
\item{...}{Not used.}
}
\value{
An object of class \code{hoplite}, with its \code{name} and \code{classes}, for \code{\link{predict.hoplite}}.
Errors have the class \code{hoplite_error}.
}
\examples{
\dontrun{
signs <- hoplite_start("signs")
predict(signs, "stop.png")
close(signs)
}
}
