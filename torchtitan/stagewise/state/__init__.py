"""What a job saves, resumes and reports."""
