"""Tables, figures and pages made from logs. Nothing here needs MPI or torch."""
