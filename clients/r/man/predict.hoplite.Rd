\name{predict.hoplite}
\alias{predict.hoplite}
\title{Classify Images}
\description{
Images of any size are decoded and resized by the server, as they were for training.
}
\usage{
\method{predict}{hoplite}(object, newdata, ...)
}
\arguments{
\item{object}{From \code{\link{hoplite_start}} or \code{\link{hoplite_connect}}.}
\item{newdata}{Paths; the contents of a file as a raw vector, or a list of them; or an array of doubles from 0 to 1, or
of raw bytes. An array is height by width, height by width by channels, or images by height by width by channels.}
\item{...}{Not used.}
}
\value{
A data frame with a row for each image.
\item{label}{A factor of the hoplite's classes.}
\item{confidence}{The softmax probability of the label; \code{NA} if the server withholds scores.}
\item{suspicious}{Whether a detector flags the image; \code{NA} if the hoplite has none.}
\item{suspicion}{The detector's score. The image is flagged if it is above 0.}
\item{release}{The number of the release that made the prediction.}
}
\examples{
\dontrun{
predict(hoplite_start("signs"), Sys.glob("photos/*.jpg"))
}
}
