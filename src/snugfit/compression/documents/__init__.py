"""What `compress` leaves for people to read: the model card and the report with plots."""
