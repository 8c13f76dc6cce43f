"""What a rank reads about itself so that a report can say why the job hangs."""
